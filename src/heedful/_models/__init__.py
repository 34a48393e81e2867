"""Changing whole PyTorch models in place. PyTorch and Transformers are imported only when these are called."""

from typing import TYPE_CHECKING, Literal, TypeVar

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

    survey.accelerate(whole_model(model), quantize, attention, padding)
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


def linearize(model: Model, *, num_features: int = 256, window: int | None = None, seed: int = 0) -> Model:
    """Give a BERT, GPT-2 or T5 model Performer self-attention, in place, and return it. It needs fine-tuning then.

    Args:
        num_features: the rows of each layer's random projection, which joins the `state_dict`.
        window: keys up to this far from a query stay exact; with 0, none do. None is the smallest window that keeps
            the model's position bias.
        seed: of the projections.

    The arguments are recorded in the model's config. Where heedful has been imported, `from_pretrained` gives the model
    back linearized, and `linearize(model)` leaves it so. Elsewhere it raises.
    """
    from heedful._models.patches import checked_model

    module = checked_model(model)
    if reason := release_refusal():
        raise RuntimeError(f"cannot linearize this model, because {reason}")
    from heedful._models.linearizing import linearized

    linearized.linearize(module, num_features, window, seed)
    return model
