//! What an adapter changes in one matrix. It is applied to each row as that is read, so no merged model is ever held.

use std::collections::BTreeMap;
use std::path::Path;

use crate::{Error, Location, Tensor};

#[derive(Clone, Debug, Default)]
pub(crate) struct LoraUpdate {
    pub low_rank: Option<LowRank>,
    /// The trainable token ids, and the tensor that holds their replacement rows.
    pub token_rows: Option<(Vec<u32>, Location)>,
}

/// The matrix gains `scale × left × right`.
#[derive(Clone, Debug)]
pub(crate) struct LowRank {
    pub left: Factor,
    pub right: Factor,
    pub rank: usize,
    pub scale: f32,
    /// DoRA's magnitudes: each updated row is rescaled to this length.
    pub lengths: Option<Location>,
}

/// A matrix within a tensor, which may also hold the factors of other experts.
#[derive(Clone, Debug)]
pub(crate) struct Factor {
    pub tensor: Location,
    /// The index of its first element in the tensor.
    pub start: usize,
    /// The distance between its rows, and between its columns.
    pub strides: [usize; 2],
}

impl Factor {
    pub fn whole(tensor: Location) -> Self {
        let strides = if tensor.transposed { [1, tensor.shape[1]] } else { [tensor.shape[1], 1] };
        Self { tensor, start: 0, strides }
    }

    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    pub fn skip_rows(self, rows: usize) -> Self {
        Self { start: self.start + rows * self.strides[0], ..self }
    }

    pub fn read(&self, folder: &Path, [rows, columns]: [usize; 2]) -> Result<Vec<f32>, Error> {
        let (mapped, mut values) = (Tensor::map(folder, &self.tensor)?, vec![0.0; rows * columns]);
        values.chunks_mut(columns).enumerate().for_each(|(row, out)| self.read_row(&mapped, row, out));
        Ok(values)
    }

    fn read_row(&self, mapped: &Tensor, row: usize, out: &mut [f32]) {
        mapped.read(self.start + row * self.strides[0], self.strides[1], out);
    }
}

impl LoraUpdate {
    pub fn map(&self, folder: &Path, columns: usize) -> Result<Merger, Error> {
        let map = |location: &Location| Tensor::map(folder, location);
        let low_rank = self.low_rank.as_ref().map(|LowRank { left, right, rank, scale, lengths }| {
            let (mapped, mut scaled) = (map(&right.tensor)?, vec![vec![0.0; columns]; *rank]);
            for (index, row) in scaled.iter_mut().enumerate() {
                right.read_row(&mapped, index, row);
                row.iter_mut().for_each(|value| *value *= scale);
            }
            Ok::<_, Error>(LoraFactors {
                left: (left.clone(), map(&left.tensor)?),
                right: scaled,
                lengths: lengths.as_ref().map(map).transpose()?,
            })
        });
        let token_rows = self.token_rows.as_ref().map(|(tokens, rows)| {
            Ok::<_, Error>((tokens.iter().zip(0..).map(|(&token, row)| (token as usize, row)).collect(), map(rows)?))
        });
        Ok(Merger { low_rank: low_rank.transpose()?, token_rows: token_rows.transpose()? })
    }
}

/// An update whose tensors are memory-mapped, ready to merge.
pub(crate) struct Merger {
    low_rank: Option<LoraFactors>,
    token_rows: Option<(BTreeMap<usize, usize>, Tensor)>,
}

struct LoraFactors {
    left: (Factor, Tensor),
    /// Already multiplied by the scale.
    right: Vec<Vec<f32>>,
    lengths: Option<Tensor>,
}

impl Merger {
    /// Applies the update to one row. On entry, `weights` holds the base's row.
    pub fn merge_into(&self, row: usize, weights: &mut [f32]) {
        if let Some((places, rows)) = &self.token_rows
            && let Some(&place) = places.get(&row)
        {
            rows.read_row(place, weights);
        }
        let Some(LoraFactors { left: (left, mapped), right, lengths }) = &self.low_rank else { return };
        let mut shares = vec![0.0; right.len()];
        left.read_row(mapped, row, &mut shares);
        for (share, direction) in shares.iter().zip(right) {
            weights.iter_mut().zip(direction).for_each(|(weight, value)| *weight += share * value);
        }
        if let Some(lengths) = lengths {
            let mut length = [0.0];
            lengths.read(row, 1, &mut length);
            let stretch = length[0] / weights.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
            weights.iter_mut().for_each(|weight| *weight *= stretch);
        }
    }
}
