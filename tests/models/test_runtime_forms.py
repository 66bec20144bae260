import copy
import gc
import weakref

import pytest
import torch
from support.random_forms import (
    INT4,
    WIDE,
    assert_same_generation,
    dense,
    generate,
    int8,
    low_rank,
    mixed,
    pivot,
    relative_error,
    save_compressed,
    tucker,
)
from support.tiny import logits_of, random_tokens, tensors_of
from transformers import CompileConfig

import rankfold
from rankfold.models.runtime.rankfold_forms import Form
from rankfold.models.runtime.rankfold_matrices import IntegerMatrix, Matrix, SparseMatrix, integer_spec

FORMS = {
    "low-rank": low_rank(64),
    "pivot": pivot(64),
    "int8": low_rank(64, left=int8(0), right=int8(1)),
    "dense-int8": dense(int8(0)),
    "int4": low_rank(64, left=INT4, right=INT4),
    "6-bit": dense(integer_spec(6)),
    "ragged-int4": low_rank(21, left=INT4, right=INT4),
    "mixed": low_rank(64, left=mixed(0, 40), right=mixed(1, 32)),
    "tucker": tucker(),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    shape = WIDE | {"num_hidden_layers": 1, "attention_bias": True}
    return {
        name: save_compressed(tmp_path_factory.mktemp(name), spec, dtype=torch.bfloat16, **shape)
        for name, spec in FORMS.items()
    }


@pytest.fixture
def model(folders):
    return rankfold.load(folders["low-rank"], dtype=torch.float32)


def products_on_the_input(model):
    """How many matrices multiply the attention's input in one forward pass."""
    inputs = []
    note = lambda module, args: inputs.append(args[0]) if isinstance(module, Matrix) else None  # noqa: E731
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        logits_of(model)
    return sum(x is inputs[0] for x in inputs)


def unshared_logits(model):
    with torch.enable_grad():
        return model(random_tokens(3, 24)).logits.detach().float()


def resident_bytes(layers):
    """Of the memory behind every tensor of the layers and of their stacks."""
    stacks = [form.shared.stack for form in layers.modules() if isinstance(form, Form) and form.shared]
    modules = [layers, *(stack.matrix for stack in stacks if stack)]
    tensors = [
        t
        for module in modules
        for t in (*module.parameters(), *module.buffers())
        if t.numel() and not t.is_meta
    ]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@pytest.mark.parametrize("form", ["low-rank", "pivot", "dense-int8", "int4", "6-bit", "tucker"])
def test_one_first_matmul(folders, form):
    model = rankfold.load(folders[form])
    assert products_on_the_input(model) == 1
    assert relative_error(logits_of(model), unshared_logits(model)) < 0.03
    assert products_on_the_input(model.float()) == 1
    torch.testing.assert_close(logits_of(model), unshared_logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_resident_bytes_are_those_on_disk_and_what_the_kernels_need(folders, form):
    model = rankfold.load(folders[form])
    expected = sum(tensor.nbytes for name, tensor in tensors_of(folders[form]).items() if ".layers." in name)
    cores = [module for module in model.modules() if isinstance(module, SparseMatrix)]
    pruned = sum(2 * (core.rows * core.columns - core.count) for core in cores)
    for matrix in (module for module in model.modules() if isinstance(module, IntegerMatrix)):
        rows, groups, bits = matrix.rows, -(-matrix.columns // 64), matrix.bits
        expected += -(-rows // 64) * 64 * groups * (36 if bits <= 4 else 72)
        expected -= rows * (-(-matrix.columns * bits // 8) + 2 * groups)
    generate(model, steps=2)
    assert resident_bytes(model.model.layers) == expected + pruned
    assert resident_bytes(model.float().bfloat16().model.layers) == expected + pruned


@pytest.mark.parametrize("form", FORMS)
def test_saved_again_unchanged(folders, form, tmp_path):
    model = rankfold.load(folders[form])
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(tensors_of(tmp_path), tensors_of(folders[form]), atol=0, rtol=0)
    assert torch.equal(logits_of(rankfold.load(tmp_path)), logits_of(model))


@pytest.mark.parametrize("form", ["pivot", "int8", "int4", "tucker"])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_device_map(folders, form, place, tmp_path):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    loading = {"device_map": places | {"model.layers.0": place}, "offload_folder": tmp_path}
    model = rankfold.load(folders[form], **loading)
    for tokens in (random_tokens(1, 2), random_tokens(24, 24)):
        assert (
            relative_error(logits_of(model, tokens), logits_of(rankfold.load(folders[form]), tokens)) < 0.03
        )
    if place == "disk":
        with pytest.raises(ValueError, match="offloaded"):
            rankfold.load(folders[form], latent_cache="v", **loading)


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_a_form_is_its_dense_matrix(folders, form):
    projection = rankfold.load(folders[form], dtype=torch.float32).model.layers[0].self_attn.v_proj
    for tokens in (3, 600):
        x = torch.randn(tokens, 128, generator=torch.Generator().manual_seed(0))
        assert relative_error(projection(x), x @ projection.dense().T + projection.bias) < 1e-5


def test_a_training_step_reaches_the_stack(model):
    before, tokens = logits_of(model), random_tokens(2, 8)
    factors = [parameter for name, parameter in model.named_parameters() if name.endswith("values")]
    model(tokens, labels=tokens).loss.backward()
    assert all(factor.grad.any() for factor in factors)
    torch.optim.SGD(factors, lr=0.1).step()
    assert products_on_the_input(model) == 1
    assert relative_error(logits_of(model), before) > 0.01
    torch.testing.assert_close(logits_of(model), unshared_logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["data", "parameter", "assign", "copy"])
def test_replaced_weights_are_used(model, how):
    before = logits_of(model)
    model = copy.deepcopy(model) if how == "copy" else model
    right = model.model.layers[0].self_attn.v_proj.right
    if how == "parameter":
        right.values = torch.nn.Parameter(-right.values)
    elif how == "assign":
        name = "model.layers.0.self_attn.v_proj.right.values"
        model.load_state_dict({name: -right.values.detach()}, strict=False, assign=True)
    else:
        right.values.data = -right.values.data
    assert relative_error(logits_of(model), before) > 0.01
    torch.testing.assert_close(logits_of(model), unshared_logits(model), atol=1e-4, rtol=0)


def test_a_stopped_forward_leaves_nothing_behind(model):
    inputs = []

    def stop(module, args):
        inputs.append(weakref.ref(args[0]))
        raise LookupError

    with model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(stop), pytest.raises(LookupError):
        logits_of(model)
    gc.collect()
    assert inputs[0]() is None


@torch.no_grad()
def test_a_second_thread_never_gets_the_first_ones_products(model):
    attention, other = model.model.layers[0].self_attn, torch.ones(3, 24, 128)
    expected, found = attention.k_proj(other), []

    def intrude(*_):
        hook.remove()
        attention.q_proj(other)

    # The other thread starts while the first computes its products, and goes on once that has stored them.
    hook = attention.q_proj.shared.stack.matrix.register_forward_hook(intrude)
    with attention.q_proj.register_forward_hook(lambda *_: found.append(attention.k_proj(other))):
        logits_of(model)
    torch.testing.assert_close(found[-1], expected)


@torch.no_grad()
def test_a_projection_called_alone_keeps_nothing(model):
    attention, x = model.model.layers[0].self_attn, torch.ones(1, 128)
    attention.q_proj(x)
    assert torch.equal(attention.k_proj(x.zero_())[0], attention.k_proj.bias)


@pytest.mark.parametrize(
    ("form", "mode", "backend"),
    [
        ("low-rank", None, "eager"),
        ("pivot", "kv", "aot_eager"),
        ("int8", "v", "eager"),
        ("int4", "kv", "eager"),
        ("mixed", "v", "eager"),
        ("tucker", "kv", "eager"),
    ],
)
def test_decoding_compiles_to_one_graph(folders, form, mode, backend):
    model, graphs = rankfold.load(folders[form], latent_cache=mode), []
    expected = generate(model, cache_implementation="static")

    def record(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    config = CompileConfig(fullgraph=True, backend=record, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    assert_same_generation(generate(model, cache_implementation="static", compile_config=config), expected)
    (graph,) = graphs
    # These read a tensor on the host, which a CUDA graph cannot capture.
    assert not any(name in graph.code for name in (".item(", "tolist", "nonzero", "masked_scatter"))
