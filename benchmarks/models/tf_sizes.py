"""The sizes of the workloads: small for tests, medium for two CPU cores, large for a GPU."""

SIZE_NAMES = ("small", "medium", "large")

SIZES: dict[str, dict[str, dict[str, int]]] = {
    "gpt": {
        "small": dict(batch=4, depth=4, length=128, width=32, heads=2, vocabulary=64),
        "medium": dict(batch=8, depth=12, length=256, width=128, heads=4, vocabulary=256),
        # GPT-2 with 124M parameters
        "large": dict(batch=8, depth=12, length=1024, width=768, heads=12, vocabulary=50257),
    },
    "llm": {
        "small": dict(batch=2, depth=2, length=250, width=32, heads=2, vocabulary=1024),
        "medium": dict(batch=1, depth=4, length=4096, width=128, heads=4, vocabulary=16384),
        "large": dict(batch=1, depth=8, length=8192, width=1024, heads=8, vocabulary=128256),
    },
    "resnet110": {  # `depth` counts the blocks in each of three stages
        "small": dict(batch=16, depth=2, pixels=16),
        "medium": dict(batch=32, depth=18, pixels=32),
        "large": dict(batch=512, depth=18, pixels=32),
    },
    "unet": {  # `depth` counts the convolutions in a block
        "small": dict(batch=4, depth=2, pixels=32, channels=8, levels=1),
        "medium": dict(batch=8, depth=2, pixels=128, channels=16, levels=4),
        "large": dict(batch=8, depth=2, pixels=512, channels=64, levels=4),
    },
    "densenet121": {
        "small": dict(batch=2, pixels=32, classes=10),
        "medium": dict(batch=8, pixels=160, classes=10),
        "large": dict(batch=64, pixels=224, classes=1000),
    },
    "resnet50": {
        "small": dict(batch=2, pixels=32, classes=10),
        "medium": dict(batch=16, pixels=160, classes=10),
        "large": dict(batch=128, pixels=224, classes=1000),
    },
    "lstm": {
        "small": dict(batch=16, length=100, width=32),
        "medium": dict(batch=64, length=1000, width=128),
        "large": dict(batch=256, length=2000, width=512),
    },
}
