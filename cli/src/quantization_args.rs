//! The flags that `quantize` shares with a submission.

use std::path::{Path, PathBuf};

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_datafiles::conversations;
use gauntlet_hub::Source;
use gauntlet_proto::v1::{ChatRequest, QuantizationSettings};

#[derive(clap::Args)]
#[command(next_help_heading = "Quantization", allow_negative_numbers = true)]
pub struct QuantizationArgs {
    /// int8, int4, fp8, none, or auto for the smallest that passes the gate [default: int8, or as the model is
    /// stored if it is quantized or runs on vLLM]
    #[arg(long, visible_alias = "quantization", value_parser = Profile::names(), ignore_case = true)]
    #[arg(hide_possible_values = true)]
    profile: Option<String>,
    /// The highest mean KL divergence from the source that passes [default: int8 0.01, fp8 0.05, int4 0.2, auto 0.05; with experts 0.04, 0.1, 0.25, 0.05]
    #[arg(long, value_name = "X")]
    max_mean_kl: Option<f64>,
    /// For int4, the layers' mean bits per weight, up to 8.25. Extra bits keep the most sensitive matrices in int8 [default: the least, 4.5 for groups of 32]
    #[arg(long, value_name = "X")]
    layer_bits: Option<f64>,
    /// For int4, how many weights share a scale: 32, 64 or 128 [default: 32]
    #[arg(long, value_name = "N")]
    group_size: Option<u32>,
    /// Conversations to calibrate and measure on, such as rows of messages, as JSON, JSON Lines or CSV [default: built-in ones]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// For a model that is already quantized, the unquantized one to measure it against
    #[arg(long, value_name = "MODEL")]
    reference_model: Option<String>,
}

impl QuantizationArgs {
    /// Returns the profile and its settings. The flags override `profile` and `file`, which come from a spec file.
    pub fn over(
        self,
        profile: String,
        file: Option<QuantizationSettings>,
    ) -> anyhow::Result<(String, QuantizationSettings)> {
        let file = file.unwrap_or_default();
        let settings = QuantizationSettings {
            max_mean_kl: self.max_mean_kl.or(file.max_mean_kl),
            layer_bits: self.layer_bits.or(file.layer_bits),
            group_size: self.group_size.or(file.group_size),
            conversations: self.calibration.as_deref().map(sample).transpose()?.unwrap_or(file.conversations),
            reference_model: Source::canonical(&self.reference_model.unwrap_or(file.reference_model)),
        };
        Ok((self.profile.unwrap_or(profile), settings))
    }
}

fn sample(path: &Path) -> anyhow::Result<Vec<ChatRequest>> {
    Ok(conversations::sample(path)?.print_warnings())
}
