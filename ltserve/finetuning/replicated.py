"""A job that several replicas run together. Those present share out each step's examples, so that the result is the
same, but for rounding, however they come and go.
"""

import msgspec

from ltserve.finetuning import packing
from ltserve.finetuning.driver import JobDriver, Listener
from ltserve.finetuning.progress import Progress
from ltserve.host.files import digest
from ltserve.spec.distributed import Commit, JoinQuorum, Quorum
from ltserve.spec.training import OptimizerStep, TrainResult
from ltserve.text.dataset import Example


class ReplicatedDriver(JobDriver):
    _quorum = Quorum(0, 0, None)

    async def _join_quorum(self, listener: Listener) -> None:
        ours, base_model, before = self.progress, self.plan.base_model, self._quorum
        identity = digest(
            self.plan.identity, repr((base_model.shape.layout, base_model.parallelism))
        )  # ranks sum with their like
        self._quorum = await self._trainers.train(JoinQuorum(identity, ours.step, msgspec.json.encode(ours)))
        if self._quorum.progress:
            theirs = msgspec.json.decode(self._quorum.progress, type=Progress)
            ours.steps, ours.validations = theirs.steps, theirs.validations  # the checkpoints are in their folder
            await listener.note(f"Healed from a peer, after step {ours.step}")
        if self._quorum.size != before.size:
            await listener.note(f"Replicas after step {ours.step}: {self._quorum.size}")

    async def _learn(self, examples: list[Example], weight: float, update: OptimizerStep) -> TrainResult | None:
        share = packing.shares(examples, self._quorum.size)[self._quorum.place]
        packs = list(self.plan.packs(share)) or [[] for _ in range(self.plan.base_model.parallelism.dp)]
        fed = await self._feed(packs, weight, update.step, first=self._quorum.place << 32)
        done: TrainResult | None = await self._trainers.train(Commit(update, fed.loss, fed.right))
        return done
