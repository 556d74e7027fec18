//! Finds the tensors that make up one matrix, and checks them against each other.

use std::collections::BTreeMap;

use crate::location::FLOATS;
use crate::lora::LoraUpdate;
use crate::scheme::Scheme;
use crate::{Dense, Dtype, Error, Format, Location};

/// The tensors of a quantized matrix, by their names within its module.
pub mod part {
    /// One code in each byte.
    pub const WEIGHT: &str = "weight";
    /// Each code is offset by half its range, and packed into 32-bit words from the low bits up.
    pub const PACKED: &str = "weight_packed";
    pub const SCALE: &str = "weight_scale";
    pub const SHAPE: &str = "weight_shape";
    pub const ZERO_POINT: &str = "weight_zero_point";
    /// The group of each column, for schemes whose groups are not consecutive columns.
    pub const GROUPS: &str = "weight_g_idx";
}

#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub dense: Dense,
    /// This is `None` for a float matrix.
    pub scheme: Option<Scheme>,
    pub parts: BTreeMap<&'static str, Location>,
    /// Present where an adapter changes the matrix.
    pub update: Option<LoraUpdate>,
    /// Whether the matrix is to be taken as the floats that its codes stand for.
    pub is_decoded: bool,
}

impl Stored {
    /// `find` looks up a tensor, and returns the error to report if it is missing.
    pub fn locate(
        dense: &Dense,
        schemes: &[Scheme],
        find: impl Fn(&str) -> Result<Location, Error>,
    ) -> Result<Self, Error> {
        let (name, shape) = (|part: &str| format!("{}.{part}", dense.module), [dense.rows, dense.columns]);
        let packed = find(&name(part::PACKED)).ok().filter(|_| !schemes.is_empty());
        let (kind, mut weight) = match packed {
            Some(packed) => (part::PACKED, packed),
            None => (part::WEIGHT, find(&dense.weight())?),
        };
        let mut stored =
            Self { dense: dense.clone(), scheme: None, parts: BTreeMap::new(), update: None, is_decoded: false };
        if schemes.is_empty() || (kind == part::WEIGHT && FLOATS.contains(&weight.dtype)) {
            weight.transposed = dense.transposed;
            weight.expect(&dense.weight(), &shape, &FLOATS)?;
            stored.parts.insert(kind, weight);
            return Ok(stored);
        }

        let words = |count: usize, format: Format| (count * format.bits()).div_ceil(32);
        let holds = |scheme: &&Scheme| match (kind, scheme.format) {
            (part::PACKED, Format::Fp8) => false,
            (part::PACKED, format) => weight.shape.last() == Some(&words(dense.columns, format)),
            (_, format) => weight.dtype == if format == Format::Fp8 { Dtype::F8_E4M3 } else { Dtype::I8 },
        };
        let scales = find(&name(part::SCALE))?;
        let zero_points = find(&name(part::ZERO_POINT));
        let fits = |scheme: &&Scheme| match scheme.scale_shape(&shape) {
            [1, 1] => scales.shape.iter().all(|&side| side == 1),
            sides => scales.shape == sides,
        };
        // If the matrix has zero points, an asymmetric scheme is preferred.
        let matching = schemes.iter().filter(holds).filter(fits);
        let mut scheme = *matching.min_by_key(|scheme| scheme.symmetric == zero_points.is_ok()).ok_or_else(|| {
            let found = format!("{} {:?} with scales {:?}", weight.dtype, weight.shape, scales.shape);
            Error::tensor(&name(kind), format!("is {found}, which no scheme in config.json gives a {shape:?} matrix"))
        })?;

        scales.expect(&name(part::SCALE), &scales.shape, &FLOATS)?;
        if kind == part::PACKED {
            weight.expect(&name(kind), &[dense.rows, words(dense.columns, scheme.format)], &[Dtype::I32])?;
        } else {
            weight.expect(&name(kind), &shape, &[weight.dtype])?;
            scheme.format = if scheme.format == Format::Int4 { Format::Int8 } else { scheme.format };
        }
        if !scheme.symmetric {
            let zero_points = zero_points?;
            if kind == part::PACKED && scheme.block[0] == 1 {
                let shape = [words(dense.rows, scheme.format), scheme.scale_shape(&shape)[1]];
                zero_points.expect(&name(part::ZERO_POINT), &shape, &[Dtype::I32])?;
            } else {
                zero_points.expect(&name(part::ZERO_POINT), &scales.shape, &[Dtype::I8])?;
            }
            stored.parts.insert(part::ZERO_POINT, zero_points);
        }
        if let Ok(groups) = find(&name(part::GROUPS)) {
            groups.expect(&name(part::GROUPS), &[dense.columns], &[Dtype::I32])?;
            stored.parts.insert(part::GROUPS, groups);
        }
        stored.parts.extend([(kind, weight), (part::SCALE, scales)]);
        Ok(Self { scheme: Some(scheme), ..stored })
    }

    /// The main tensor, which holds the floats or the codes.
    pub fn weight(&self) -> &Location {
        self.parts.get(part::PACKED).unwrap_or_else(|| &self.parts[part::WEIGHT])
    }

    /// Whether its floats are worked out as it is read.
    pub fn is_computed(&self) -> bool {
        self.update.is_some() || self.is_decoded
    }

    pub fn storage(&self) -> Storage {
        let Some(Scheme { format, symmetric, block }) = self.scheme.filter(|_| !self.is_decoded) else {
            // Rounding a merged weight to its base's type would lose much of a small update.
            return Storage::Float(if self.is_computed() { Dtype::F32 } else { self.weight().dtype });
        };
        let group = block[1].min(self.dense.columns);
        let fits_kernels = group == self.dense.columns || group.is_multiple_of(format.least_group());
        match symmetric && fits_kernels && !self.parts.contains_key(part::GROUPS) {
            true => Storage::Codes(Coding { format, group, scales: self.parts[part::SCALE].dtype }),
            false => Storage::OtherCodes,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Float(Dtype),
    Codes(Coding),
    /// Quantized in a way that no kernel supports, such as with zero points. It can still be read as floats.
    OtherCodes,
}

/// A symmetric quantization that the kernels can use without conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    pub format: Format,
    /// How many consecutive weights of a row share a scale.
    pub group: usize,
    pub scales: Dtype,
}
