"""Changing whole PyTorch models in place. PyTorch and Transformers are imported only when these are called."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from heedful._frameworks.transformers import release_refusal
from heedful._models import config_files, pickles

if TYPE_CHECKING:
    from heedful._models.report import AccelerationReport

Model = TypeVar("Model")

pickles.offer_former_names()
config_files.open_them_when_read()  # after a bare `import heedful`, `from_pretrained` loads a linearized model


def accelerate(
    model: Model,
    *,
    quantize: Literal["int8", "int4"] | None = None,
    attention: Literal["int8"] | None = None,
    padding: Literal["keep", "skip"] | None = None,
) -> Model:
    """Make a model faster, in place, and return it. What worked before works after, with the same results.

    In inference, each layer is recorded at its first call, and then runs fused, in `generate` too. Every other
    attention and linear layer within reach runs on heedful. What heedful cannot serve keeps its own code, call by call,
    and `acceleration_report` tells why. If this fails, the model is left as it was.

    Args:
        model: a `torch.nn.Module`, or a pipeline of Transformers or diffusers.
        quantize: "int8" or "int4" keeps packed copies of the weights, and uses them whenever no gradient is needed. It
            needs no calibration. The copies follow every change to the originals, and only `restore` drops them. To
            hold no originals, load the model with a `heedful.hf.HeedfulConfig`.
        attention: "int8" runs attention's products in int8 wherever that is faster and gradients are off, and has fused
            layers keep their key/value cache in int8. It pays on long contexts.
        padding: whether fused layers compute the positions whose mask is 0. With "skip", their states are finite and
            unspecified. None skips them only in a call where nothing that is returned, or that a hook sees, depends on
            them: under a sequence-classification head, in sentence-transformers' `encode`, and in a `generate` that
            returns tokens. A decoder skips only left padding.
    """
    from heedful._models import survey
    from heedful._models.pipelines import whole_model

    if not survey.accelerate(whole_model(model), quantize, attention, padding):
        warnings.warn(f"accelerate found nothing to change: {acceleration_report(model)}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate` and `linearize`, in place, and return the model."""
    from heedful._models import survey
    from heedful._models.pipelines import whole_model

    survey.restore(whole_model(model))
    return model


def acceleration_report(model: object) -> "AccelerationReport":
    """What heedful has changed in a model as it is now, and what it has left and why. `str()` gives a summary."""
    from heedful._models.pipelines import whole_model
    from heedful._models.report import report

    return report(whole_model(model))


def linearize(
    model: Model,
    *,
    data: Iterable[Mapping[str, Any]] | None = None,
    num_features: int = 256,
    window: int | None = None,
    exact_layers: int | Sequence[int] = 0,
    seed: int = 0,
) -> Model:
    """Make a Transformers model's self-attention linear in the length, in place, and return it. Its results change.

    Keys near a query stay exact, and the others pass through a feature map. The model's weights stay as they are. If
    this fails or is interrupted, so does the model. `acceleration_report` gives each layer's error.

    Where heedful has been imported, `from_pretrained` gives a saved model back linearized. Elsewhere it raises.

    Args:
        data: dicts of the model's inputs, as a tokenizer or a `DataLoader` gives them. Each head's feature map is
            fitted to its own softmax attention on them, and a decoder also sees its first four real tokens exactly.
            It uses about 32,000 tokens. Without `data` the map is FAVOR+, and the model needs fine-tuning.
        num_features: of each map. The maps join the `state_dict`.
        window: keys up to this far from a query stay exact. None is the smallest window that keeps the model's
            position bias, and with `data` at least 64. Without `data` it may be 0, and then no key is exact.
        exact_layers: how many of the layers that fit worst keep softmax attention; or a list of layers' numbers.
        seed: of the fit, or of FAVOR+'s projections.
    """
    from heedful._models.patches import checked_model

    module = checked_model(model)
    if reason := release_refusal():
        raise RuntimeError(f"cannot linearize this model, because {reason}")
    from heedful._models.linearizing import linearized

    linearized.linearize(module, data, exact_layers, {"num_features": num_features, "window": window, "seed": seed})
    return model
