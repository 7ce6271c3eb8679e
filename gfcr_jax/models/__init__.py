"""One Flax NNX decoder for every family, with LoRA and Hugging Face I/O."""

from gfcr_jax.models._blocks.delta_rule import CHUNK, DeltaInputs, delta_chunk, delta_step, packed_delta_rule
from gfcr_jax.models._blocks.experts import Spread
from gfcr_jax.models._blocks.parts import KEPT, attention, full_precision
from gfcr_jax.models._classifier import StoredClassifier, open_frozen
from gfcr_jax.models._config import DecoderConfig, DeltaConfig
from gfcr_jax.models._decoder import Attend, Decoder, PassInputs, for_cpu_decoding
from gfcr_jax.models._files import HUB_NAME, fetch
from gfcr_jax.models._load import Place, StoredModel, load, read_config
from gfcr_jax.models._lora import add_lora, merged_kernel, without_lora
from gfcr_jax.models._names import paths_by_name
from gfcr_jax.models._rope import RopeScaling
from gfcr_jax.models._save import save
from gfcr_jax.models._scanned import ScannedDecoder, Sums, unstacked
from gfcr_jax.models._sharding import MESH_AXES, ONE_DEVICE, Axes, Layout, check_mesh, make_layout, place

__all__ = [
    "Decoder",
    "DecoderConfig",
    "RopeScaling",
    "add_lora",
    "attention",
    "load",
    "read_config",
    "save",
    "without_lora",
]
