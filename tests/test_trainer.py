"""The one case of Transformers' `Trainer` in the quick tier. The others are in `libraries/`."""

import transformers

import memsaver
from tests.helpers.torch_steps import assert_equal
from tests.helpers.transformers_steps import arguments, examples, language_model, padded, trained


def test_one_line_before_the_trainer_gives_the_same_weights_in_less_memory(tmp_path):
    def train(model):
        options = arguments(tmp_path, gradient_accumulation_steps=2, activation_checkpointing=True)
        return trained(transformers.Trainer(model, options, padded, examples(4)))

    expected, plain_bytes = train(language_model())
    found, peak_bytes = train(memsaver.checkpoint_model(language_model()))
    assert_equal(found, expected)
    assert peak_bytes < plain_bytes / 4
