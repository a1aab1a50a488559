import random

import pytest

from ltserve.text.stops import StopScanner


def by_definition(text, stops, keep_match):
    for end in range(len(text) + 1):
        if matched := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep_match else end - max(matched)], True
    return text, False


@pytest.mark.parametrize("keep_match", [False, True])
def test_any_split_gives_the_text_before_the_first_stop(keep_match):
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(3000):
        stops, pieces = [word(5) for _ in range(rng.randint(0, 3))], [word(4) for _ in range(6)]
        scanner, sent = StopScanner(stops, keep_match=keep_match), ""
        for piece in pieces:
            sent += scanner.add(piece)
            if scanner.stopped:
                break
        assert (sent + scanner.finish(), scanner.stopped) == by_definition("".join(pieces), stops, keep_match)


def test_only_a_possible_beginning_is_held_back():
    scanner = StopScanner(["\n\nUser:"])
    assert [scanner.add(piece) for piece in ["Hi\n", "\nUs", "ually\n"]] == ["Hi", "", "\n\nUsually"]
    assert scanner.finish() == "\n"


def test_a_match_counts_by_where_it_ends():
    scanner = StopScanner(["ab", "abcd"])
    assert scanner.add("xab", may_stop=False) + scanner.add("c") == "x"
    assert not scanner.stopped
    assert scanner.add("d") == ""
    assert scanner.stopped
