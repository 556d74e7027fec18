//! A request's quantization settings: their defaults and their limits.

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{Checkpoint, Dense, Network};
use gauntlet_proto::v1::{ChatSettings, QuantizationSettings};
use gauntlet_requests::{Invalid, conversations, in_range};
use gauntlet_text::Conversation;
use prost::Message;

/// The most bytes of a user's conversations. They are stored with the submission, and this is several times what
/// calibration reads.
pub const MAX_CALIBRATION_BYTES: usize = 1 << 20;
const GROUP_SIZES: [usize; 3] = [32, 64, 128];

#[derive(Clone, Debug)]
pub struct Options {
    /// If this is `None`, the profile is chosen from the checkpoint.
    pub profile: Option<Profile>,
    /// Whether an adapter gets an artifact of its own, beside its base's, unless it has to be merged. That takes a store.
    pub shares_base: bool,
    max_mean_kl: Option<f64>,
    pub(crate) layer_bits: f64,
    pub(crate) group_size: usize,
    pub(crate) conversations: Vec<Conversation>,
    pub(crate) chat: ChatSettings,
}

impl Options {
    pub fn resolve(profile: &str, settings: &QuantizationSettings, chat: ChatSettings) -> Result<Self, Invalid> {
        let profile = Profile::parse_optional(profile).map_err(|error| Invalid(format!("quantization: {error}")))?;
        let for_int4 = [("layer_bits", settings.layer_bits.is_some()), ("group_size", settings.group_size.is_some())];
        if let Some((field, _)) = for_int4.into_iter().find(|(_, given)| *given)
            && !matches!(profile, Some(Profile::Int4 | Profile::Auto))
        {
            return Err(Invalid(format!("{field}: applies only to the profiles int4 and auto")));
        }
        let group_size = settings.group_size.map_or(GROUP_SIZES[0], |size| size as usize);
        if !GROUP_SIZES.contains(&group_size) {
            return Err(Invalid(format!("group_size: must be 32, 64 or 128, not {group_size}")));
        }
        let least_bits = 4.0 + 16.0 / group_size as f64;
        let layer_bits = in_range("layer_bits", settings.layer_bits.unwrap_or(least_bits), least_bits..=8.25)?;

        let given = &settings.conversations;
        in_range(
            "conversations: their total size in bytes",
            given.iter().map(Message::encoded_len).sum(),
            0..=MAX_CALIBRATION_BYTES,
        )?;
        let conversation = |(index, request)| {
            conversations::from_request(Clone::clone(request))
                .map_err(|error| Invalid(format!("conversations[{index}].{error}")))
        };
        Ok(Self {
            profile,
            shares_base: false,
            max_mean_kl: settings.max_mean_kl.map(|limit| in_range("max_mean_kl", limit, 0.0..=100.0)).transpose()?,
            layer_bits,
            group_size,
            conversations: given.iter().enumerate().map(conversation).collect::<Result<_, _>>()?,
            chat,
        })
    }

    /// The gate's limit. Each default is a few times what a small model loses, and larger models lose less.
    ///
    /// Any rounding sends a few tokens of a mixture to other experts that scored nearly the same. That adds to its
    /// divergence at every profile, so its limits are higher.
    pub(crate) fn limit(&self, profile: Profile, network: &Network) -> f64 {
        let [dense, mixture] = match profile {
            Profile::None | Profile::Int8 => [0.01, 0.04],
            Profile::Fp8 => [0.05, 0.1],
            Profile::Auto => [0.05, 0.05],
            Profile::Int4 => [0.2, 0.25],
        };
        self.max_mean_kl.unwrap_or(if network.has_experts() { mixture } else { dense })
    }
}

/// Checks that the quantized `model` could have been made from `reference`.
pub fn check_reference(model: &Checkpoint, reference: &Checkpoint) -> Result<(), Invalid> {
    let shapes = |checkpoint: &Checkpoint| {
        let (network, size) = (checkpoint.network(), |dense: &Dense| (dense.rows, dense.columns));
        let blocks: Vec<_> =
            network.blocks().into_iter().flatten().flatten().map(|dense| (dense.weight(), size(dense))).collect();
        (checkpoint.architecture().name.clone(), checkpoint.architecture().vocabulary(), size(network.head()), blocks)
    };
    let problem = if model.format().is_none() {
        "applies only to a model that is already quantized"
    } else if reference.format().is_some() {
        "must not be quantized itself"
    } else if shapes(model) != shapes(reference) {
        "has another architecture or other sizes than the model"
    } else {
        return Ok(());
    };
    Err(Invalid(format!("reference_model: {problem}")))
}
