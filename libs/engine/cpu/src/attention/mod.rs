//! Attention over the paged cache.
//!
//! A shared-prefix group reads its common blocks once, for all its tokens and for all the query heads of a key-value
//! head. Each token then reads its own tail alone. Sums always run through the positions in order, so the result does
//! not depend on the grouping.

mod block_run;
mod cache;
mod number;
mod softmax;
mod task;

use gauntlet_engine::{AttentionMetadata, SharedPrefixGroup};
use std::cell::RefCell;

pub use self::cache::Cache;
use self::task::{AttentionTask, Scratch};
use crate::pool::Disjoint;
use crate::simd::{LANES, dispatch, dispatch_integers};
use crate::{Cpu, Rows};

/// The most query rows in a shared-prefix group: its tokens times the query heads of one key-value head.
const GROUP_ROWS: usize = 12;

type Vector = [f32; LANES];

pub fn apply(cpu: &Cpu, cache: &Cache, layer: usize, qkv: &Rows, metadata: AttentionMetadata<'_>, out: &mut Rows) {
    thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
    let (AttentionMetadata { attention, views, tables }, heads) = (metadata, cache.layout.heads);
    let (heads_per_kv, width) = (heads.queries / heads.keys, heads.queries * heads.size);
    let prefix_groups = metadata.shared_prefix_groups((GROUP_ROWS / heads_per_kv).max(1));
    let out = Disjoint::new(out.reshape(views.len(), width));
    cpu.pool.run(heads.keys * prefix_groups.len(), |index| {
        let (kv_head, prefix_group) = (index / prefix_groups.len(), &prefix_groups[index % prefix_groups.len()]);
        let views = &views[prefix_group.tokens.clone()];
        let task = AttentionTask {
            prefix_group,
            attention,
            views,
            tables,
            kv_head,
            heads_per_kv,
            head_dim: heads.size,
            width,
            qkv,
            out: &out,
        };
        SCRATCH.with_borrow_mut(|scratch| {
            if cache.layout.narrow {
                dispatch_integers!(cpu.kernels, |simd| task.run::<_, i16>(simd, &cache.head(layer, kv_head), scratch));
            } else {
                dispatch!(cpu.kernels, |simd| task.run::<_, f32>(simd, &cache.head(layer, kv_head), scratch));
            }
        });
    });
}
