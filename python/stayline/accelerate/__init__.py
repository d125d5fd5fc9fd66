"""Fault tolerance for a training loop that is written with Hugging Face's Accelerate."""

from stayline._trainers._versions import require

_ACCELERATOR = "accelerator:Accelerator."
require(
    "accelerate",
    "1.16",
    {
        _ACCELERATOR + "prepare_data_loader": "data_loader device_placement",
        _ACCELERATOR + "prepare_model": "model device_placement evaluation_mode",
        _ACCELERATOR + "prepare_optimizer": "optimizer device_placement",
        _ACCELERATOR + "prepare_scheduler": "scheduler",
        _ACCELERATOR + "save_state": "output_dir",
        _ACCELERATOR + "_prepare_one": "obj first_pass",
        "state:AcceleratorState._shared_state": "",
        "state:PartialState._shared_state": "",
        "state:GradientState._add_dataloader": "dataloader",
        "state:GradientState._set_sync_gradients": "sync_gradients",
    },
)

from stayline.accelerate._accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
