"""What the linear-attention kernels are told.

All the work is one routine, the *sweep*. It walks one head's tokens a *chunk* at a time. *Sources* add the outer
product of their features and their values to a state; *readers* multiply the state by their features, and see the
sources of their own chunk directly. Three sweeps give the results and all the gradients:

| sweep   | sources                                      | readers | they get                   |
|---------|----------------------------------------------|---------|----------------------------|
| OUTPUTS | keys, with the values [v, 1]                 | queries | out, and the weights' sum  |
| QUERIES | the same                                     | queries | d_q                        |
| KEYS    | queries, last first, with the gradient of    | keys    | d_k, and d_v as their out  |
|         | [weighted sum of v, sum of weights] as values |         |                            |

So the backward pass needs no state from the forward pass, and is stabilised by the same code.

With fewer heads than threads, a sweep is cut into *pieces*, and takes two stages. In the first, each piece *summarises*
its sources: it adds them to an empty state. In the second, each joins the summaries before it and serves its readers.
The first piece of all has its state from the start, so it serves its readers at once, and is shorter.
"""

from heedful._cpu.runtime.jobs import Job, Numbers, Operand
from heedful._ops.linear.spec import FEATURE_MAPS, SIGNATURE

CHUNK = 32  # a multiple of every LANES. Longer chunks update the state less often, but have more pairs within them
OUTPUTS, QUERIES, KEYS = range(3)
FAVOR, RELU, ELU, IDENTITY = map(FEATURE_MAPS.index, ("favor", "relu", "elu", "identity"))


class LinearJob(Job, operands=(*SIGNATURE.inputs, *SIGNATURE.outputs, *SIGNATURE.gradients)):
    """`stats` has an offset for each query, and its sum of weights; for FAVOR, the rest of that sum's log.

    `d_k` and `d_v` have rows for each query head.
    """

    batch_shape: Numbers  # innermost first
    batch_axes: int
    heads: int
    group: int  # query heads for each key/value head
    q_length: int
    k_length: int
    dim: int
    value_dim: int
    features: int
    feature_map: int
    causal: bool
    normalize: bool
    norm_scale: float  # dim ** -0.5
    projection_scale: float  # dim ** -0.25
    log_features: float

    # The state after this job's tokens. A long sweep is several stages, each of which resumes from it.
    last_values: Operand
    last_feature_sums: Operand
    last_feature_max: Operand

    end_max: Operand  # `new_feature_max`, if the state that the forward pass returned has a gradient
    q_shares: Operand  # each token's sum of weight x weight's gradient, over its pairs with other tokens
    k_shares: Operand
    checkpoints: Operand  # the state and its feature_max before every `spacing`-th token, and after the last
    anchors: Operand  # the decay's gradient at those tokens
    spacing: int = 0

    sweep: int = OUTPUTS
    cuts: Numbers = Numbers((0, 0))  # the pieces' steps. Without causality, all the sources come before the readers
    pieces: int = 1
    summaries: Operand  # for each piece: its state, its feature_max, and a row that starts with its log decay
    joins: bool = False  # this is the second stage


class TangentJob(LinearJob, operands=(*SIGNATURE.input_tangents, *SIGNATURE.output_tangents)):
    """For forward mode, which has a kernel of its own."""
