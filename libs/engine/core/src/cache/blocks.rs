//! The KV cache's block pool: reference counts, and the prefix cache.
//!
//! A prompt's block is keyed by the prefix before it and by its own tokens, so prefixes match exactly and there is no
//! hash to collide. A block that nobody holds stays in the prefix cache until its space is needed.

use std::collections::BTreeMap;

use crate::{AdapterId, BLOCK_TOKENS, BlockId};

/// Only this many idle short-lived blocks are kept. That is enough for a question's options to share its tokens.
const SHORT_LIVED_BLOCKS: usize = 64;

/// Identifies the content of a prefix of whole blocks. Blocks are reused, but these ids never are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix(u64);

impl Prefix {
    /// The empty prefix. Each adapter has its own, so none ever finds another's blocks.
    pub fn start_of(adapter: Option<AdapterId>) -> Self {
        Self(adapter.map_or(0, |id| u64::MAX - u64::from(id)))
    }
}

type BlockKey = (Prefix, [u32; BLOCK_TOKENS]);

/// `tokens` may be shorter than a block. It is padded with an id that no real token has.
fn key(prefix: Prefix, tokens: &[u32]) -> BlockKey {
    (prefix, std::array::from_fn(|index| tokens.get(index).copied().unwrap_or(u32::MAX)))
}

/// A block of the full table in the prefix cache, and the prefix that ends with it.
#[derive(Clone, Copy)]
pub struct CachedBlock {
    pub id: BlockId,
    pub prefix: Prefix,
}

#[derive(Clone, Copy)]
enum Entry {
    Full(BlockKey),
    /// The prefix that ends with the block, and the index of its windowed table.
    Windowed(Prefix, usize),
}

/// How long a cached block is worth keeping once nobody holds it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Lifetime {
    #[default]
    Long,
    /// It is reused before untouched memory is, so that many one-off prompts do not fill the cache.
    Short,
}

#[derive(Clone, Default)]
struct KvBlock {
    holders: u32,
    entry: Option<Entry>,
    lifetime: Lifetime,
    released_at: u64,
}

pub struct BlockPool {
    blocks: Vec<KvBlock>,
    blank: Vec<BlockId>,
    /// For each [`Lifetime`], the cached blocks that nobody holds, by time of release. The least recently used is evicted
    /// first.
    idle: [BTreeMap<u64, BlockId>; 2],
    /// The prefix cache. It is sorted, so blocks that start with the same tokens are neighbours.
    remembered: BTreeMap<BlockKey, CachedBlock>,
    windowed: BTreeMap<(Prefix, usize), BlockId>,
    clock: u64,
}

impl BlockPool {
    pub fn new(size: usize) -> Self {
        Self {
            blocks: vec![KvBlock::default(); size],
            blank: (0..size as BlockId).rev().collect(),
            idle: Default::default(),
            remembered: BTreeMap::new(),
            windowed: BTreeMap::new(),
            clock: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.blank.len() + self.idle.iter().map(BTreeMap::len).sum::<usize>()
    }

    pub fn in_use(&self) -> usize {
        self.blocks.len() - self.available()
    }

    pub fn holders(&self, block: BlockId) -> u32 {
        self.blocks[block as usize].holders
    }

    /// The caller must have checked that a block is [available](Self::available).
    pub fn allocate(&mut self) -> BlockId {
        let [long, short] = &mut self.idle;
        let blank = if short.len() > SHORT_LIVED_BLOCKS { None } else { self.blank.pop() };
        let id =
            blank.or_else(|| Some(short.pop_first().or_else(|| long.pop_first())?.1)).expect("a block is available");
        match std::mem::replace(&mut self.blocks[id as usize], KvBlock { holders: 1, ..KvBlock::default() }).entry {
            Some(Entry::Full(key)) => _ = self.remembered.remove(&key),
            Some(Entry::Windowed(prefix, table)) => _ = self.windowed.remove(&(prefix, table)),
            None => {}
        }
        id
    }

    pub fn hold(&mut self, blocks: &[BlockId]) {
        for &id in blocks {
            let block = &mut self.blocks[id as usize];
            if block.holders == 0 {
                self.idle[block.lifetime as usize].remove(&block.released_at);
            }
            block.holders += 1;
        }
    }

    /// Releases the last block first, so that a prefix is evicted from its end and its start stays useful.
    pub fn release(&mut self, blocks: &[BlockId]) {
        for &id in blocks.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            if block.entry.is_some() {
                self.clock += 1;
                block.released_at = self.clock;
                self.idle[block.lifetime as usize].insert(self.clock, id);
            } else {
                self.blank.push(id);
            }
        }
    }

    /// Returns the cached blocks after `prefix` that `tokens` starts with.
    pub fn find(&self, mut prefix: Prefix, tokens: &[u32]) -> Vec<CachedBlock> {
        let next = |chunk: &[u32; BLOCK_TOKENS]| {
            self.remembered.get(&(prefix, *chunk)).copied().inspect(|block| prefix = block.prefix)
        };
        tokens.as_chunks().0.iter().map_while(next).collect()
    }

    /// Finds the cached block after `prefix` that shares the longest start with `tokens`, and the length shared.
    pub fn find_part(&self, prefix: Prefix, tokens: &[u32]) -> Option<(CachedBlock, usize)> {
        let wanted = key(prefix, tokens);
        let neighbours = [self.remembered.range(..wanted).next_back(), self.remembered.range(wanted..).next()];
        let siblings = neighbours.into_iter().flatten().filter(|((theirs, _), _)| *theirs == prefix);
        let common = |theirs: &[u32]| theirs.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        let parts = siblings.map(|((_, theirs), &block)| (block, common(theirs)));
        parts.filter(|&(_, count)| count > 0).max_by_key(|&(_, count)| count)
    }

    /// Finds the block of a windowed table that has the same tokens as `block`.
    pub fn find_windowed(&self, block: CachedBlock, table: usize) -> Option<BlockId> {
        self.windowed.get(&(block.prefix, table)).copied()
    }

    /// Caches `tokens` after `prefix`, and returns the id of the longer prefix. `blocks` has the full table's block,
    /// and then each windowed table's.
    pub fn remember(&mut self, prefix: Prefix, tokens: &[u32], blocks: &[BlockId], lifetime: Lifetime) -> Prefix {
        let key = key(prefix, tokens);
        let mut mark = |id: BlockId, entry| {
            (self.blocks[id as usize].entry, self.blocks[id as usize].lifetime) = (Some(entry), lifetime);
            id
        };
        let cached = *self.remembered.entry(key).or_insert_with(|| {
            self.clock += 1;
            CachedBlock { id: mark(blocks[0], Entry::Full(key)), prefix: Prefix(self.clock) }
        });
        for (table, &id) in blocks[1..].iter().enumerate() {
            self.windowed
                .entry((cached.prefix, table))
                .or_insert_with(|| mark(id, Entry::Windowed(cached.prefix, table)));
        }
        cached.prefix
    }
}
