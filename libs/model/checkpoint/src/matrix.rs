//! A memory-mapped matrix, read row by row however it is stored.

use std::path::Path;

use crate::lora::Merger;
use crate::scheme::Scheme;
use crate::stored::{Stored, part};
use crate::{Dtype, Error, Storage, Tensor};

pub struct MappedMatrix {
    name: String,
    /// The indexes of the stored rows that were selected.
    rows: Vec<u32>,
    columns: usize,
    storage: Storage,
    weight: Tensor,
    scaling: Option<GroupScales>,
    merger: Option<Merger>,
}

struct GroupScales {
    scheme: Scheme,
    groups: usize,
    scales: Tensor,
    zero_points: Option<Tensor>,
    group_of_column: Option<Vec<usize>>,
}

impl MappedMatrix {
    pub(crate) fn map(folder: &Path, stored: &Stored, rows: Vec<u32>) -> Result<Self, Error> {
        let map = |part| stored.parts.get(part).map(|location| Tensor::map(folder, location)).transpose();
        let (dense, weight) = (&stored.dense, Tensor::map(folder, stored.weight())?);
        let mut scaling = None;
        if let (Some(scheme), Some(scales)) = (stored.scheme, map(part::SCALE)?) {
            let groups = dense.columns.div_ceil(scheme.block[1]);
            let group_of_column: Option<Vec<_>> = map(part::GROUPS)?
                .map(|tensor| tensor.bytes().as_chunks().0.iter().map(|id| u32::from_le_bytes(*id) as usize).collect());
            if group_of_column.iter().flatten().any(|&group| group >= groups) {
                let name = format!("{}.{}", dense.module, part::GROUPS);
                return Err(Error::tensor(&name, format!("names a group beyond the {groups} that have scales")));
            }
            scaling =
                Some(GroupScales { scheme, groups, scales, zero_points: map(part::ZERO_POINT)?, group_of_column });
        }
        let merger = stored.update.as_ref().map(|update| update.map(folder, dense.columns)).transpose()?;
        Ok(Self {
            name: dense.weight(),
            rows,
            columns: dense.columns,
            storage: stored.storage(),
            weight,
            scaling,
            merger,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn storage(&self) -> Storage {
        self.storage
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let Some(scaling) = &self.scaling else {
            self.weight.read_row(self.rows[row] as usize, out);
            return self.merger.iter().for_each(|merger| merger.merge_into(self.rows[row] as usize, out));
        };
        let (mut codes, mut scales) = (vec![0; self.columns], vec![0.0; scaling.groups]);
        self.read_codes(row, &mut codes, &mut scales);
        let Scheme { format, block, .. } = scaling.scheme;
        for (column, (out, code)) in out.iter_mut().zip(codes).enumerate() {
            let group = scaling.group_of_column.as_ref().map_or(column / block[1], |groups| groups[column]);
            *out = (format.decode(code) - scaling.zero_point(self.rows[row] as usize, group)) * scales[group];
        }
    }

    /// A quantized row's codes, and the scale of each of its groups.
    pub fn read_codes(&self, row: usize, codes: &mut [i8], scales: &mut [f32]) {
        let (scaling, row) = (self.scaling.as_ref().expect("it is quantized"), self.rows[row] as usize);
        let width = self.weight.stored_shape()[1] * self.weight.dtype().bitsize() / 8;
        let bytes = &self.weight.bytes()[row * width..][..width];
        match (self.weight.dtype(), scaling.scheme.format.bits()) {
            (Dtype::I32, 4) => {
                let (pairs, odd) = codes.as_chunks_mut();
                odd.iter_mut().for_each(|code| *code = (bytes[pairs.len()] & 15) as i8 - 8);
                pairs
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4].map(|at| at as i8 - 8));
            }
            (Dtype::I32, _) => codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = (byte ^ 0x80) as i8),
            _ => codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = *byte as i8),
        }
        scaling.scales.read(row / scaling.scheme.block[0] * scaling.groups, 1, scales);
    }
}

impl GroupScales {
    fn zero_point(&self, row: usize, group: usize) -> f32 {
        let Some(tensor) = &self.zero_points else { return 0.0 };
        let (row, bits) = (row / self.scheme.block[0], self.scheme.format.bits());
        if tensor.dtype() == Dtype::I8 {
            return (tensor.bytes()[row * self.groups + group] as i8).into();
        }
        // Zero points are packed down the columns, whereas weights are packed along the rows.
        let word = u32::from_le_bytes(tensor.bytes().as_chunks().0[row * bits / 32 * self.groups + group]);
        ((word >> (row * bits % 32)) % (1 << bits)) as f32 - (1 << (bits - 1)) as f32
    }
}
