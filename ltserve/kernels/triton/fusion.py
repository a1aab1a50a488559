"""Rewrites an exported graph so that each small op runs inside its neighbour's kernel. No bit of a result changes.

A Llama block of a small step then has 9 launches, and 4 more with adapters:

    add_norm, matmul, write_kv with RoPE, attention and its merge, matmul, add_norm, matmul with SwiGLU, matmul

Each matmul's input is stored once, already rounded, and the op after a split-K matmul adds up its partial sums.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

_ops, _aten = torch.ops.ltserve_gpu, torch.ops.aten


def fuse(module: GraphModule) -> None:
    graph = module.graph
    nodes = (node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    if any(map(_mutates_activations, nodes)):  # moving a read past such a write would change it
        return
    for node in _calls(graph, _aten._assert_tensor_metadata.default):  # export adds one before each cast
        graph.erase_node(node)
    graph.eliminate_dead_code()
    for rewrite in _share_repeats, _activate_in_matmuls, _rotate_in_writes, _sum_in_readers, _round_in_writers:
        rewrite(graph)
    module.recompile()


def _share_repeats(graph: Graph) -> None:
    """Lists the query tiles once for all layers, and rounds an activation once for all the matmuls that read it."""
    firsts: dict[object, Node] = {}
    for node in _calls(graph, _ops.query_tiles.default, _ops.quantize.default, _aten.to.dtype):
        if (first := firsts.setdefault((node.target, node.args, *node.kwargs.items()), node)) is not node:
            _replace(node, first)


def _activate_in_matmuls(graph: Graph) -> None:
    for node in _calls(graph, _ops.gated_act.default):
        if (matmul := _only_reader_of(node, _ops.matmul.default)) and _get(matmul, "kind") is None:
            _set(matmul, **{name: _get(node, name) for name in ("kind", "alpha", "limit")})
            _replace(node, matmul)


def _rotate_in_writes(graph: Graph) -> None:
    for node in _calls(graph, _ops.write_kv.default):
        rope, shape = _only_reader_of(node, _ops.rope.default), [_get(node, n) for n in ("heads", "kv_heads", "dim")]
        if rope and [_get(rope, name) for name in ("heads", "key_heads", "dim")] == shape:
            copied = "qkv", "frequencies", "query_norm", "key_norm", "eps", "scale"
            _set(node, rope_positions=_get(rope, "positions"), **{name: _get(rope, name) for name in copied})
            graph.erase_node(rope)


def _sum_in_readers(graph: Graph) -> None:
    readers = _ops.add_norm.default, _ops.gated_act.default, _ops.rope.default, _ops.write_kv.default
    for node in _calls(graph, *readers):
        if summed := _only_reader_of(node, _ops.sum_pieces.default):
            _replace(summed, _get(summed, "x"))


def _round_in_writers(graph: Graph) -> None:
    writers = _ops.matmul.default, _ops.attention.default, _ops.gated_act.default, _ops.sum_pieces.default
    for node in _calls(graph, _aten.to.dtype, _ops.quantize.default):
        source: Any = node.args[0]
        is_cast = node.target == _aten.to.dtype
        if is_cast and (node.kwargs or node.args[1:] not in ((torch.bfloat16,), (torch.float16,))):
            continue
        if is_cast and (writer := _only_reader_of(node, *writers)) and _get(writer, "dtype") == torch.float32:
            _set(writer, dtype=node.args[1])
            _replace(node, writer)
        elif source.target is operator.getitem and source.args[1] == 0:
            norm = source.args[0]
            if norm.target == _ops.add_norm.default and _get(norm, "kind") is None:
                _round_in_norm(norm, source, node, is_cast=is_cast)


def _round_in_norm(norm: Node, normed: Node, rounding: Node, *, is_cast: bool) -> None:
    """A norm's program holds a whole token, so it can find the token's scale too."""
    _set(norm, kind=str(rounding.args[1]).removeprefix("torch."), keep_normed=len(normed.users) > 1)
    results = [(rounding, 0)] if is_cast else [(user, user.args[1]) for user in rounding.users]
    for result, index in results:
        result.target, result.args = operator.getitem, (norm, (2, 3)[index == 1])
    for node in rounding, normed:
        if not node.users:
            norm.graph.erase_node(node)


def _mutates_activations(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "aten" and node.target._schema.is_mutable  # type: ignore[union-attr]


def _calls(graph: Graph, *ops: object) -> list[Node]:
    return [node for node in graph.nodes if node.target in ops]


def _only_reader_of(node: Node, *ops: object) -> Node | None:
    """The call that gives `node` its first argument, if it is to one of `ops` and nothing else reads its result."""
    source = node.args[0]
    is_private = isinstance(source, Node) and len(source.users) == 1 and node.args.count(source) == 1
    return source if isinstance(source, Node) and is_private and source.target in ops else None


def _replace(node: Node, by: Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def _index(node: Node, name: str) -> int:
    return [argument.name for argument in node.target._schema.arguments].index(name)  # type: ignore[union-attr]


def _get(node: Node, name: str) -> Any:
    return node.args[_index(node, name)]


def _set(node: Node, **arguments: Any) -> None:
    for name, value in arguments.items():
        node.update_arg(_index(node, name), value)
