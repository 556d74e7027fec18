//! The cosines and sines of rotary positions. Layers with equal RoPEs share one table, computed once in each step.

use gauntlet_checkpoint::{Heads, QueryGrowth, Rope};

use crate::Backend;

#[derive(Clone, Copy)]
pub struct RopeId(usize);

/// One distinct RoPE, with its angles for the current batch.
struct RopeTable<Rows> {
    rope: Rope,
    angles: Rows,
    /// These are used only if queries grow, and have the growth multiplied in.
    query_angles: Rows,
}

pub struct RopeTables<B: Backend> {
    tables: Vec<RopeTable<B::Rows>>,
}

impl<B: Backend> RopeTables<B> {
    pub fn new() -> Self {
        Self { tables: Vec::new() }
    }

    pub fn register(&mut self, rope: &Rope) -> RopeId {
        RopeId(self.tables.iter().position(|known| known.rope == *rope).unwrap_or_else(|| {
            let (angles, query_angles) = Default::default();
            self.tables.push(RopeTable { rope: rope.clone(), angles, query_angles });
            self.tables.len() - 1
        }))
    }

    /// Call this before a step's other operations, because an upload makes a GPU start those that it has deferred.
    pub fn upload(&mut self, ops: &B, positions: &[u32]) {
        for RopeTable { rope, angles, query_angles } in &mut self.tables {
            let (mut values, width) = (cosines_and_sines(rope, positions), 2 * rope.frequencies.len());
            ops.upload(&values, width, angles);
            if let Some(QueryGrowth { rate, period }) = rope.query_growth {
                for (row, &position) in values.chunks_mut(width).zip(positions) {
                    let growth = 1.0 + rate * ((position as usize / period) as f32).ln_1p();
                    row.iter_mut().for_each(|value| *value *= growth);
                }
                ops.upload(&values, width, query_angles);
            }
        }
    }

    /// Rotates the queries and keys at the start of each row.
    pub fn rotate(&self, ops: &B, RopeId(index): RopeId, qkv: &mut B::Rows, heads: Heads) {
        let (table, end) = (&self.tables[index], heads.queries + heads.keys);
        if table.rope.query_growth.is_some() {
            ops.rope(qkv, &table.query_angles, 0..heads.queries, heads.size);
            ops.rope(qkv, &table.angles, heads.queries..end, heads.size);
        } else {
            ops.rope(qkv, &table.angles, 0..end, heads.size);
        }
    }
}

/// For each position, the cosines of its angles and then their sines.
fn cosines_and_sines(rope: &Rope, positions: &[u32]) -> Vec<f32> {
    let row = |&position: &u32| {
        let angles = rope.frequencies.iter().map(move |frequency| position as f32 * frequency);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin))
    };
    positions.iter().flat_map(row).map(|value| value * rope.magnitude).collect()
}
