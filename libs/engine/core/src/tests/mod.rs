mod async_scheduling;
mod external;
mod generation;
mod scheduling;

use crate::{BLOCK_TOKENS, Batch, BlockCopy, CacheShape, KvTables, StateRun};

/// A cache that stores the tokens themselves, so that a test can see what each row would attend to.
struct TokenCache {
    shape: CacheShape,
    /// Each token is stored with its table and its position.
    slots: Vec<(u32, usize, u32)>,
    states: Vec<Vec<u32>>,
}

impl TokenCache {
    fn new(shape: CacheShape) -> Self {
        let slots = vec![(u32::MAX, 0, 0); shape.blocks * BLOCK_TOKENS];
        Self { shape, slots, states: vec![vec![u32::MAX]; shape.states] }
    }

    /// The sequence that each output of the batch sees. Every row's windows and state must agree with its full table.
    fn run(&mut self, batch: &Batch) -> Vec<Vec<u32>> {
        let tables = Vec::from_iter([&batch.kv].into_iter().chain(&batch.windowed_kv));
        assert_eq!(tables.len(), 1 + self.shape.windowed_tables());
        tables.iter().enumerate().for_each(|(table, kv)| self.store(batch, table, kv));
        let read = |row: usize, table: usize, first: usize| {
            let blocks = batch.views[row].blocks(&tables[table].tables);
            let token = |at: usize| {
                let (token, writer, position) =
                    self.slots[blocks[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS];
                assert_eq!((writer, position as usize), (table, at));
                token
            };
            Vec::from_iter((first..batch.views[row].visible).map(token))
        };
        let seen = Vec::from_iter((0..batch.tokens.len()).map(|row| read(row, 0, 0)));
        for (row, seen) in seen.iter().enumerate() {
            let first = self.shape.windowed.map_or(0, |windowed| seen.len().saturating_sub(windowed.window));
            (1..tables.len()).for_each(|table| assert_eq!(read(row, table, first), seen[first..]));
        }
        self.advance_states(batch, &seen);
        batch.outputs.iter().map(|&row| seen[row as usize].clone()).collect()
    }

    fn store(&mut self, batch: &Batch, table: usize, kv: &KvTables) {
        for ((&slot, &token), &position) in kv.slots.iter().zip(&batch.tokens).zip(&batch.positions) {
            self.slots[slot as usize] = (token, table, position);
        }
        for &BlockCopy { from, to, tokens } in &kv.copies {
            let [from, to] = [from, to].map(|block| block as usize * BLOCK_TOKENS);
            self.slots.copy_within(from..from + tokens, to);
        }
    }

    /// Each chain reads the states as they were before the step, and none may use a slot that another writes.
    fn advance_states(&mut self, batch: &Batch, seen: &[Vec<u32>]) {
        let rows = Vec::from_iter(batch.state_runs.iter().flat_map(|run| run.rows.clone()));
        assert_eq!(rows, Vec::from_iter(0..if self.shape.states > 0 { seen.len() } else { 0 }));
        let chains = Vec::from_iter(StateRun::chains(&batch.state_runs));
        for (index, chain) in chains.iter().enumerate() {
            let others = chains.iter().enumerate().filter(|(other, _)| *other != index).flat_map(|(_, runs)| *runs);
            let mut state = chain[0].from.map_or_else(Vec::new, |from| self.states[from as usize].clone());
            for run in *chain {
                assert!(others.clone().all(|other| other.to != run.to && other.from != Some(run.to)));
                state.extend(&batch.tokens[run.rows.clone()]);
                assert_eq!(state, seen[run.rows.end - 1]);
                self.states[run.to as usize] = state.clone();
            }
        }
    }
}
