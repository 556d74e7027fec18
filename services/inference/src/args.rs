//! The flags that say which models to load, and onto which device.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use gauntlet_checkpoint::quantization::Profile;
use gauntlet_device::DeviceArgs;

use crate::cache_size::CacheArgs;

#[derive(Clone, clap::Args)]
pub struct ModelArgs {
    /// A Hugging Face repo or a folder, with a model or an adapter. A classifier or a decision model generates nothing
    pub model: String,
    #[command(flatten)]
    pub parts: gauntlet_hub::PartArgs,
    /// Quantize while loading: int8, fp8, none, or int4 or auto, which calibrate first [default: as the model is
    /// stored]
    #[arg(long, value_parser = PossibleValuesParser::new(Profile::names()).try_map(|name| name.parse::<Profile>()))]
    #[arg(ignore_case = true, hide_possible_values = true)]
    pub profile: Option<Profile>,
    /// The reward model that picks the best of N in a chat. Without one, a chat has one candidate
    #[arg(long, value_name = "MODEL")]
    pub reward_model: Option<String>,
    #[command(flatten)]
    pub device: DeviceArgs,
    #[command(flatten)]
    pub cache: CacheArgs,
}
