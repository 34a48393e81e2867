"""heedful's products: on each instruction, in linear layers, and in whole stacks of encoder layers."""

import copy

import bare_products
import pytest
import torch
from processes import python
from tiny_models import ENCODERS, build, inputs_for
from torch import nn

import heedful
from heedful._cpu.target import TARGET
from heedful._models.running import stack
from heedful._models.weights import products


@pytest.fixture(autouse=True)
def our_products_win(monkeypatch):
    monkeypatch.setattr(stack, "kernels_are_faster", lambda *sizes: True)
    monkeypatch.setattr(products, "products_are_faster", lambda *sizes: True)
    heedful.set_num_threads(2)


def pair(make):
    model = build(make)
    return model, heedful.accelerate(copy.deepcopy(model))


def distance(found, expected):
    return float((found.double() - expected).detach().norm() / expected.detach().norm())


def test_this_processors_products():
    bare_products.check()


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("needed", "shape", "without", "instruction"),
    [
        ("avx512bw", "avx512", "avx512vnni", "vpmaddubsw"),
        ("avx2", "avx2", "avx512vnni,avxvnni", "vpmaddubsw"),
        ("sse2", "neon", "", "portable"),
    ],
)
def test_int8_on_lesser_processors(needed, shape, without, instruction):
    if needed not in TARGET.features:
        pytest.skip(f"needs {needed}")
    finished = python("import bare_products; bare_products.check(['int8'])", HEEDFUL_ISA=shape, HEEDFUL_WITHOUT=without)
    assert finished.stdout.split() == [instruction]


@pytest.mark.skipif("avx512vnni" not in TARGET.features, reason="needs avx512vnni")
def test_vnni_on_256_bits():
    """AVX-VNNI's instruction, in AVX-512's encoding."""
    finished = python(
        f"""
        from heedful._cpu import target
        target.TARGET = target.TARGET._replace(features={TARGET.features!r}, absent_features={TARGET.absent_features!r})
        import bare_products
        bare_products.check(["int8"])
        """,
        HEEDFUL_ISA="avx2",
    )
    assert finished.stdout.split() == ["vpdpbusd"]


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("shape", "cpu", "feature", "product", "multiply"),
    [
        ("avx512", "znver4", "avx512bf16", "bfloat16", "vdpbf16ps"),
        ("avx512", "cascadelake", "avx512vnni", "int8", "vpdpbusd"),
        ("neon", "neoverse-n1", "dotprod", "int8", "sdot"),
        ("neon", "neoverse-n1", "bf16", "bfloat16", "bfdot"),
    ],
)
def test_the_widest_register_tile_uses_its_instruction_and_does_not_spill(shape, cpu, feature, product, multiply):
    triple = f"{'aarch64' if shape == 'neon' else 'x86_64'}-unknown-linux-gnu"
    spill = r"\bq\d+, \[sp" if shape == "neon" else r"zmm.*\(%rsp\)|\(%rsp\).*zmm"
    python(
        f"""
        import re
        from heedful._cpu import target, variant
        target.TARGET = target.Target({triple!r}, {cpu!r}, frozenset([{feature!r}]), target.TARGET.shape, frozenset())
        from heedful._cpu.compiler.build import assembly
        from heedful._ops.transformer.cpu.plan import MANY
        with variant.compiling(variant.Variant({product!r})):
            code = assembly(MANY[{product!r}].source.function(), "tiles", target.TARGET)
        rows, vectors = target.TARGET.shape.heights[-1], target.TARGET.shape.vectors
        tiles = re.findall(rf"register_tile_\\w*{{rows}}x{{vectors}}\\w*:(.*?).Lfunc_end", code, re.DOTALL)
        tile = max(tiles, key=lambda tile: tile.count({multiply!r}))
        assert tile.count({multiply!r}) >= rows * vectors
        assert not re.findall({spill!r}, tile)
        """,
        HEEDFUL_ISA=shape,
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.usefixtures("poisoned_memory")
def test_a_linear_layer_and_its_gradients_are_as_exact_as_pytorchs(precision, kernels):
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    original, fast = pair(lambda: nn.Linear(301, 203, dtype=dtype))
    x, d_out = torch.randn(3, 71, 301).to(dtype), torch.randn(3, 71, 203).bfloat16()

    def results(model, x):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            out = model(x.requires_grad_())
        return out, *torch.autograd.grad(out, (x, *model.parameters()), d_out.to(out.dtype))

    exact = results(copy.deepcopy(original).double(), x.double())
    for found, stock, wanted in zip(results(fast, x), results(original, x), exact, strict=True):
        assert found.dtype == stock.dtype
        assert distance(found, wanted) <= 1.2 * distance(stock, wanted) + 1e-6
    assert len(kernels) == 3


def test_a_linear_layer_has_second_derivatives_and_transforms():
    x, found = torch.randn(200, 300, requires_grad=True), []
    for model in pair(lambda: nn.Linear(300, 200)):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        found.append((torch.autograd.grad(slope.square().sum(), model.weight), torch.func.vmap(model)(x[None])))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("family", ["bert", "vit", "modernbert", "embeddinggemma"])
@torch.no_grad()
def test_a_fused_layer_in_half_precision_is_as_exact_as_the_stock_one(family, precision, fused_layers):
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    original, fast = pair(lambda: ENCODERS[family]().to(dtype))
    inputs = inputs_for(original, "none")
    exact = copy.deepcopy(original).float()(**inputs)[0]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        found, stock = fast(**inputs)[0], original(**inputs)[0]
    assert found.dtype == stock.dtype
    assert distance(found, exact) <= 1.05 * distance(stock, exact)
    assert len(fused_layers) == 2


@pytest.mark.parametrize("watcher", [None, "hook", "hidden states"])
@torch.no_grad()
def test_a_stack_is_one_launch_unless_something_watches_its_layers(watcher, launches):
    original, fast = pair(ENCODERS["bert"])
    inputs, seen = inputs_for(original, "none", batch=1, length=11), []
    for model in fast, original:
        if watcher == "hook":
            model.encoder.layer[0].register_forward_hook(lambda layer, given, out: 2 * out)
        out = model(**inputs, output_hidden_states=watcher == "hidden states")
        seen.append((out[0], *(out.hidden_states or ())))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert len(launches) == (2 if watcher == "hook" else 1)


def test_lora_trains_with_its_padding_skipped():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query", "value", "dense"], init_lora_weights=False)
    original, fast = pair(lambda: peft.get_peft_model(ENCODERS["bert"](), config))
    heedful.accelerate(fast, padding="skip")
    inputs, gradients = inputs_for(original), []
    for model in fast, original:
        model(**inputs)[0][inputs["attention_mask"].bool()].sin().sum().backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]))
    assert distance(*gradients) < 1e-4
    assert "on the real tokens only" in str(heedful.acceleration_report(fast))
    assert not [name for name in heedful.acceleration_report(fast).left if "encoder" in name]


@torch.no_grad()
def test_a_diffusers_model_runs_its_attention_and_its_linear_layers_on_heedful(kernels):
    diffusers = pytest.importorskip("diffusers")
    original, inputs = diffusers.DiTTransformer2DModel(2, 16, num_layers=1).eval(), torch.randn(2, 4, 32, 32)
    fast, steps = heedful.accelerate(copy.deepcopy(original), quantize="int8"), torch.tensor([10, 500])
    assert distance(*(model(inputs, steps, steps)[0] for model in (fast, original))) < 0.03
    assert set(kernels) == {"attention_forward", "many_tokens_int8", "few_tokens_int8", "pack_weight_int8"}
