//! How quantized weights are stored: the compressed-tensors layout, as `config.json` declares it.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use crate::Error;
use crate::files::CONFIG_FILE;

pub const QUANTIZATION_CONFIG: &str = "quantization_config";
pub const QUANTIZATION_METHOD: &str = "compressed-tensors";
/// Our own field of the quantization config. It lists modules that are stored in floats, because other engines read
/// them in no other form, and that we round to int8 as they load.
pub const ROUNDED_ON_LOAD: &str = "rounded_on_load";

/// The number format of a code. A weight is its code times its group's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Int4,
    /// E4M3.
    Fp8,
    Int8,
}

impl Format {
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Int4) { 4 } else { 8 }
    }

    /// The smallest group that the kernels support. A larger group must be a multiple of it, or the whole row.
    pub const fn least_group(self) -> usize {
        match self {
            Self::Int4 => 32,
            Self::Int8 => 64,
            Self::Fp8 => usize::MAX,
        }
    }

    /// The value of a code. An fp8 code is the number's own bits.
    #[inline]
    pub fn decode(self, code: i8) -> f32 {
        match self {
            Self::Fp8 if code & 0x7f == 0x7f => f32::NAN,
            // The bits are read as an f16, whose exponent bias is 8 higher, so the value is multiplied by 2⁸.
            Self::Fp8 => half::f16::from_bits((i16::from(code) << 7) as u16 & 0xbfff).to_f32() * 256.0,
            _ => code.into(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scheme {
    pub format: Format,
    pub symmetric: bool,
    /// The rows and columns that share a scale.
    pub block: [usize; 2],
}

impl Scheme {
    /// An artifact of format version 1 has no `quantization_config`.
    pub const OF_FORMAT_1: Self = Self { format: Format::Int8, symmetric: true, block: [1, 64] };

    pub fn scale_shape(self, shape: &[usize]) -> [usize; 2] {
        [0, 1].map(|side| shape[side].div_ceil(self.block[side]))
    }
}

#[derive(Deserialize)]
struct WeightsConfig {
    #[serde(rename = "type", default)]
    kind: Option<String>,
    num_bits: Option<usize>,
    symmetric: Option<bool>,
    strategy: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<[usize; 2]>,
}

pub(crate) fn rounded_on_load(config: &Value) -> Result<BTreeSet<String>, Error> {
    Option::deserialize(&config[QUANTIZATION_CONFIG][ROUNDED_ON_LOAD])
        .map(Option::unwrap_or_default)
        .map_err(|error| Error::malformed(CONFIG_FILE, format!("{QUANTIZATION_CONFIG}: {ROUNDED_ON_LOAD}: {error}")))
}

/// Returns every scheme that the config declares. Their `targets` are ignored, because a matrix's tensors show which
/// scheme it uses.
pub(crate) fn declared(config: &Value) -> Result<Vec<Scheme>, Error> {
    let config = &config[QUANTIZATION_CONFIG];
    let refuse =
        |what: String| Error::Unsupported(format!("it is already quantized, {what}: submit the float weights"));
    if config.is_null() {
        return Ok(Vec::new());
    }
    if config["quant_method"] != QUANTIZATION_METHOD {
        return Err(refuse(format!("by {}, and only {QUANTIZATION_METHOD} is read", config["quant_method"])));
    }
    if config["transform_config"].as_object().is_some_and(|transforms| !transforms.is_empty()) {
        return Err(refuse("with transforms, which are not supported".into()));
    }
    if config["sparsity_config"]["format"].as_str().is_some_and(|format| format != "dense") {
        return Err(refuse("in a sparse format, which is not supported".into()));
    }
    let groups = config["config_groups"].as_object().into_iter().flatten();
    let scheme = |(name, group): (&String, &Value)| {
        let invalid =
            |problem: String| Error::malformed(CONFIG_FILE, format!("{QUANTIZATION_CONFIG}: {name}: {problem}"));
        let weights = WeightsConfig::deserialize(&group["weights"]).map_err(|error| invalid(error.to_string()))?;
        let format = match (weights.kind.as_deref().unwrap_or("int"), weights.num_bits.unwrap_or(8)) {
            ("int", 4) => Format::Int4,
            ("int", 8) => Format::Int8,
            ("float", 8) => Format::Fp8,
            (kind, bits) => return Err(refuse(format!("to a {bits}-bit {kind}, which is not int4, int8 or fp8"))),
        };
        let block = match (weights.strategy.as_deref(), weights.group_size, weights.block_structure) {
            (Some("tensor"), ..) | (None, None, _) => [usize::MAX; 2],
            (Some("channel"), ..) | (None, Some(-1), _) => [1, usize::MAX],
            (Some("group") | None, Some(size @ 1..), _) => [1, size as usize],
            (Some("block"), _, Some(block)) if !block.contains(&0) => block,
            _ => return Err(invalid("its strategy must be tensor, channel, or group or block with a size".into())),
        };
        Ok(Scheme { format, symmetric: weights.symmetric.unwrap_or(true), block })
    };
    groups.filter(|(_, group)| !group["weights"].is_null()).map(scheme).collect()
}
