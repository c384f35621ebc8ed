"""A transformer's training step on each framework, ready for its first call.

Each function imports its own framework, and builds the model and a batch. It returns the step,
whose argument says whether to use memsaver. Only that step imports memsaver.
"""

import functools
from collections.abc import Callable

FirstStep = Callable[[bool], object]


def on_tensorflow(model_name: str, sizes: dict[str, int]) -> FirstStep:
    import keras

    from benchmarks.models import tf_workloads

    work = tf_workloads.build(model_name, sizes)
    model = keras.Sequential([keras.Input(work.x.shape[1:], dtype="int32"), work.stem])
    model = keras.Sequential([model, *work.blocks, work.head])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def step(is_planned: bool) -> object:
        if is_planned:
            import memsaver

            memsaver.checkpoint_model(model)
        return model.train_on_batch(work.x, work.y)

    return step


def on_jax(model_name: str, sizes: dict[str, int]) -> FirstStep:
    import jax

    from benchmarks.models import jax_workloads

    model = jax_workloads.build({"gpt": "gpt2", "llm": "llama"}[model_name], sizes)
    arguments = jax.block_until_ready(model.arguments())
    train_step = functools.partial(model.train_step, lambda block: block)

    def step(is_planned: bool) -> object:
        jit = jax.jit
        if is_planned:
            import memsaver

            jit = memsaver.jax.jit
        return jax.block_until_ready(jit(train_step, donate_argnums=0)(*arguments))

    return step


def on_torch(model_name: str, sizes: dict[str, int]) -> FirstStep:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        {"gpt": "gpt2", "llm": "llama"}[model_name],
        vocab_size=sizes["vocabulary"],
        hidden_size=sizes["width"],
        intermediate_size=4 * sizes["width"],
        num_hidden_layers=sizes["depth"],
        num_attention_heads=sizes["heads"],
        max_position_embeddings=sizes["length"],
        bos_token_id=1,
        eos_token_id=2,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    model.loss_type = "ForCausalLM"  # GPT-2 names none, and would warn
    optimizer = torch.optim.Adam(model.parameters())
    words = torch.randint(sizes["vocabulary"], (sizes["batch"], sizes["length"]))

    def step(is_planned: bool) -> object:
        if is_planned:
            import memsaver

            memsaver.checkpoint_model(model)
        model(input_ids=words, labels=words).loss.backward()
        return optimizer.step()

    return step


FRAMEWORKS = {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}
