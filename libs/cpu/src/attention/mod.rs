//! Attention over the paged cache.
//!
//! Neighbouring tokens whose block tables begin alike form a team: a stretch of one prompt, or the candidates of
//! one request. A team reads the blocks that it shares once, for all its tokens and all the query heads of a
//! group; each token then goes on alone through its own tail. Either way a sum runs through the positions in
//! order, so the result does not depend on the team.

mod cache;
mod number;
mod task;

use std::cell::RefCell;
use std::ops::Range;

use gauntlet_engine::{BlockId, Lookup, View};

pub use self::cache::Cache;
use self::task::Task;
use crate::buffer::Buffer;
use crate::pool::Disjoint;
use crate::simd::{LANES, dispatch};
use crate::{Cpu, Rows};

/// Query rows in a team: tokens times the heads of a group.
const TEAM_ROWS: usize = 12;

type Vector = [f32; LANES];

struct Team {
    tokens: Range<usize>,
    /// Leading blocks that are the same for all.
    shared_blocks: usize,
}

fn teams(views: &[View], tables: &[BlockId], size: usize) -> Vec<Team> {
    let mut teams: Vec<Team> = Vec::new();
    for (token, view) in views.iter().enumerate() {
        let blocks = view.blocks(tables);
        if let Some(team) = teams.last_mut().filter(|team| team.tokens.len() < size) {
            let leader = views[team.tokens.start];
            let theirs = leader.blocks(tables)[..team.shared_blocks].iter().zip(blocks);
            let common =
                if leader.table == view.table { theirs.len() } else { theirs.take_while(|(a, b)| a == b).count() };
            // A token that shares little would cost the team more than it gains.
            if common > 0 && 2 * common >= team.shared_blocks {
                team.tokens.end += 1;
                team.shared_blocks = common;
                continue;
            }
        }
        teams.push(Team { tokens: token..token + 1, shared_blocks: blocks.len() });
    }
    teams
}

pub fn apply(cpu: &Cpu, cache: &Cache, layer: usize, qkv: &Rows, lookup: Lookup<'_>, out: &mut Rows) {
    thread_local!(static SCRATCH: RefCell<Buffer<Vector>> = RefCell::default());
    let (Lookup { attention, views, tables }, heads) = (lookup, cache.layout.heads);
    let (group, width) = (heads.queries / heads.keys, heads.queries * heads.size);
    let teams = teams(views, tables, (TEAM_ROWS / group).max(1));
    let out = Disjoint::new(out.reshape(views.len(), width));
    cpu.pool.run(heads.keys * teams.len(), |index| {
        let (kv_head, team) = (index / teams.len(), &teams[index % teams.len()]);
        let views = &views[team.tokens.clone()];
        let task = Task { team, attention, views, tables, kv_head, group, head_dim: heads.size, width, qkv, out: &out };
        SCRATCH.with_borrow_mut(|scratch| {
            if cache.layout.narrow {
                dispatch!(cpu.kernels, |simd| task.run::<_, i16>(simd, &cache.head(layer, kv_head), scratch));
            } else {
                dispatch!(cpu.kernels, |simd| task.run::<_, f32>(simd, &cache.head(layer, kv_head), scratch));
            }
        });
    });
}
