use std::fmt;
use std::str::FromStr;

use crate::{Checkpoint, Coding, Dense, Dtype, Format, Storage};

use super::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// The weights as they were trained.
    None,
    Int8,
    Int4,
    Fp8,
    /// The smallest of `Int4`, `Fp8` and `Int8` that passes the quality gate.
    Auto,
}

impl Profile {
    /// The profile at which a scorer is served, and so trained.
    pub fn as_scorer(checkpoint: &Checkpoint) -> Result<Self, Error> {
        Self::resolve(checkpoint.format().is_none().then_some(Self::Int8), checkpoint)
    }

    const NAMES: [(Self, &str); 5] =
        [(Self::None, "none"), (Self::Int8, "int8"), (Self::Int4, "int4"), (Self::Fp8, "fp8"), (Self::Auto, "auto")];

    pub fn names() -> [&'static str; 5] {
        Self::NAMES.map(|(_, name)| name)
    }

    /// An empty name gives `None`, because that is how a protobuf request omits the field.
    pub fn parse_optional(name: &str) -> Result<Option<Self>, Error> {
        (!name.is_empty()).then(|| name.parse()).transpose()
    }

    pub fn stored_in(checkpoint: &Checkpoint) -> Self {
        match checkpoint.format() {
            None => Self::None,
            Some(Format::Int8) => Self::Int8,
            Some(Format::Int4) => Self::Int4,
            Some(Format::Fp8) => Self::Fp8,
        }
    }

    /// The profile that applies to a checkpoint. One that is already quantized stays as it is.
    pub fn resolve(wanted: Option<Self>, checkpoint: &Checkpoint) -> Result<Self, Error> {
        match (Self::stored_in(checkpoint), wanted) {
            (Self::None, Some(Self::Auto)) if checkpoint.trained_head().is_some() => Ok(Self::Int8),
            (Self::None, Some(wanted @ (Self::Int4 | Self::Fp8))) if checkpoint.trained_head().is_some() => {
                Err(Error::TrainedOnInt8(wanted))
            }
            (Self::None, _) => Ok(wanted.unwrap_or(Self::Int8)),
            (stored, Some(wanted)) if wanted != stored && wanted != Self::Auto => {
                Err(Error::AlreadyQuantized { stored, wanted })
            }
            (stored, _) => Ok(stored),
        }
    }

    /// Returns how each matrix of a stack is quantized, or `None` if they stay in floats. `in_block` is false for an
    /// embedding or a head, which lose too much quality below int8.
    pub fn codings(self, checkpoint: &Checkpoint, stack: &[&Dense], in_block: bool) -> Option<Vec<Coding>> {
        let stored = stack.iter().map(|dense| checkpoint.storage(dense));
        let all = |format: Format| Some(vec![coding(format, format.least_group(), stack[0].columns); stack.len()]);
        if stored.clone().all(|storage| matches!(storage, Storage::Float(_))) {
            return match self {
                _ if !in_block && checkpoint.is_rounded_on_load(stack[0]) => all(Format::Int8),
                _ if checkpoint.format().is_some() || stack.iter().any(|dense| !dense.quantizable) => None,
                Self::None => None,
                Self::Int4 if in_block => all(Format::Int4),
                Self::Fp8 if in_block => all(Format::Fp8),
                _ => all(Format::Int8),
            };
        }
        let kept: Option<Vec<_>> =
            stored.map(|storage| if let Storage::Codes(coding) = storage { Some(coding) } else { None }).collect();
        kept.filter(|kept| kept.iter().all(|coding| coding.format == kept[0].format)).or_else(|| all(Format::Int8))
    }

    /// The bytes of a checkpoint's weights when it is loaded under this profile.
    pub fn size_of(self, checkpoint: &Checkpoint) -> u64 {
        let mut bytes = 0;
        for (stack, in_block) in checkpoint.network().stacks() {
            let codings = self.codings(checkpoint, &stack, in_block);
            for (index, dense) in stack.iter().enumerate() {
                bytes += match (&codings, checkpoint.storage(dense)) {
                    (Some(codings), _) => coded_bytes(dense, codings[index]),
                    (None, Storage::Float(dtype)) => dense.rows * dense.columns * dtype.bitsize() / 8,
                    (None, _) => unreachable!("only floats are held as floats"),
                };
            }
        }
        bytes as u64 + checkpoint.vector_bytes()
    }
}

/// Chooses a group size that divides a row, by halving `group` as often as needed. If the kernels support no such size,
/// the whole row shares one scale, and int4 becomes int8 to make up for that.
pub fn coding(format: Format, group: usize, columns: usize) -> Coding {
    let mut groups = std::iter::successors(Some(group), |group| Some(group / 2));
    let group = groups.find(|&group| group < format.least_group() || columns.is_multiple_of(group));
    match group.filter(|&group| group >= format.least_group()) {
        Some(group) => Coding { format, group, scales: Dtype::BF16 },
        None if format == Format::Int4 => coding(Format::Int8, columns, columns),
        None => Coding { format, group: columns, scales: Dtype::BF16 },
    }
}

pub fn coded_bytes(dense: &Dense, Coding { format, group, scales }: Coding) -> usize {
    dense.rows * (dense.columns * format.bits() + dense.columns.div_ceil(group) * scales.bitsize()) / 8
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::NAMES.into_iter().find(|(_, known)| known.eq_ignore_ascii_case(name.trim()));
        known.map(|(profile, _)| profile).ok_or_else(|| Error::UnknownProfile(name.to_owned()))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_does_not_divide_the_row_is_halved_or_given_up() {
        let of = |format, group, columns| Some(coding(format, group, columns)).map(|it| (it.format, it.group)).unwrap();
        assert_eq!(of(Format::Int4, 128, 1536), (Format::Int4, 128));
        assert_eq!(of(Format::Int4, 128, 576), (Format::Int4, 64));
        assert_eq!(of(Format::Int4, 32, 72), (Format::Int8, 72));
        assert_eq!(of(Format::Int8, 64, 96), (Format::Int8, 96));
        assert_eq!(of(Format::Fp8, Format::Fp8.least_group(), 576), (Format::Fp8, 576));
    }
}
