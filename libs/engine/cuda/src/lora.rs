//! Adapters on the device. Their factors are always bf16, as float weights are here.

use gauntlet_checkpoint::{AdapterWeights, StackUpdate};
use gauntlet_engine::{Fault, LoraUpdates};
use half::bf16;

use crate::driver::DeviceBuffer;
use crate::encoding::{Ptr, align, encode_all};
use crate::layout::padded_side;
use crate::params::{LoraProduct, LoraSite, PRODUCT_THREADS, TokenAdapter, WARP};
use crate::step::Step;
use crate::{Matrix, Rows};

pub struct Adapter {
    /// A [`LoraSite`] for each site, whose pointers lead into `factors`.
    sites: DeviceBuffer,
    _factors: DeviceBuffer,
    most_ranks: usize,
}

impl Adapter {
    pub(crate) fn upload(step: &mut Step, weights: &AdapterWeights, narrow: bool) -> Result<Self, Fault> {
        let mut bytes = Vec::new();
        // bf16 holds each int8 code exactly, so the factors are those that the gate measured.
        let mut add = |update: &StackUpdate| match narrow {
            true => lay_out(&update.in_int8(), &mut bytes),
            false => lay_out(update, &mut bytes),
        };
        let mut sites = Vec::from_iter(weights.sites.iter().map(|it| it.as_ref().map(&mut add).unwrap_or_default()));
        let factors = send(step, &bytes)?;
        let start = factors.start::<u8>().address();
        for site in &mut sites {
            (site.a, site.b) = (moved(site.a, start), moved(site.b, start));
            (site.scales, site.first_ranks) = (moved(site.scales, start), moved(site.first_ranks, start));
        }
        let most_ranks = sites.iter().map(|site| site.rank).max().unwrap_or(0);
        Ok(Self { sites: send(step, &encode_all(&sites))?, _factors: factors, most_ranks })
    }
}

fn send(step: &mut Step, bytes: &[u8]) -> Result<DeviceBuffer, Fault> {
    let mut buffer = DeviceBuffer::default();
    let place = buffer.take(&step.context, bytes.len())?;
    step.transfers.send(bytes, place).map(|()| buffer)
}

fn moved<T>(offset: Ptr<T>, start: u64) -> Ptr<T> {
    Ptr::at(start + offset.address())
}

/// Appends a site's factors to `bytes`. Its pointers are offsets into them.
fn lay_out(update: &StackUpdate, bytes: &mut Vec<u8>) -> LoraSite {
    let sides = 1 + usize::from(update.gated);
    let (outputs, depth) = (update.rows / sides, update.factors.iter().map(|it| it.rank).max().unwrap_or(0));
    let rows = sides * padded_side(outputs);
    let (mut b, mut first_ranks) = (vec![bf16::ZERO; depth * rows], vec![0; rows]);
    for (row, (first, weights)) in update.b_rows().into_iter().enumerate() {
        let row = row / outputs * (rows / sides) + row % outputs;
        first_ranks[row] = first as u32;
        weights.iter().enumerate().for_each(|(rank, &weight)| b[rank * rows + row] = bf16::from_f32(weight));
    }
    let a = Vec::from_iter(update.a_rows().flat_map(|(row, _)| row).map(|&weight| bf16::from_f32(weight)));
    LoraSite {
        a: append(bytes, &a),
        scales: append(bytes, &Vec::from_iter(update.a_rows().map(|(_, scale)| scale))),
        b: append(bytes, &b),
        first_ranks: append(bytes, &first_ranks),
        rank: update.rank(),
        depth,
    }
}

fn append<T: bytemuck::Pod>(bytes: &mut Vec<u8>, items: &[T]) -> Ptr<T> {
    align(bytes, size_of::<T>());
    let offset = Ptr::at(bytes.len() as u64);
    bytes.extend(bytemuck::cast_slice(items));
    offset
}

/// Scratch buffers that all adapted products share.
#[derive(Default)]
pub struct LowRankProducts {
    reduced: DeviceBuffer,
    updates: DeviceBuffer,
}

impl LowRankProducts {
    /// Returns the updates for the epilogue of `input` × `matrix`.
    pub fn apply(
        &mut self,
        step: &mut Step,
        input: &Rows,
        matrix: &Matrix,
        LoraUpdates { site, runs }: LoraUpdates<'_, Adapter>,
    ) -> Result<Ptr<f32>, Fault> {
        let (tokens, rows) = (input.padded(), matrix.layout.rows());
        let mut adapters = vec![TokenAdapter::default(); tokens];
        for (run, adapter) in runs {
            adapters[run.clone()].fill(TokenAdapter { sites: adapter.sites.start() });
        }
        let most_ranks = runs.iter().map(|(_, adapter)| adapter.most_ranks).max().unwrap_or(0).next_power_of_two();
        let product = LoraProduct {
            input: input.values(),
            tokens: step.list(&adapters, tokens, TokenAdapter::default())?,
            site,
            most_ranks,
            rows,
            reduced: self.reduced.take(&step.context, tokens * most_ranks)?,
            updates: self.updates.take(&step.context, tokens * rows)?,
        };
        step.kernel("lora_reduce", [tokens, most_ranks.div_ceil(PRODUCT_THREADS / WARP), 1], PRODUCT_THREADS, &product);
        step.kernel("lora_expand", [tokens, rows.div_ceil(PRODUCT_THREADS), 1], PRODUCT_THREADS, &product);
        Ok(product.updates)
    }
}
