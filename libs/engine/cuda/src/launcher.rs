//! Starts a step's launches: one by one, or as a CUDA graph if the same launches have been seen before.
//!
//! A graph is keyed by the launches themselves, pointers included, so it can never be stale. Decoding steps do repeat,
//! because what varies between them is kept in lists on the device, and sizes are rounded up to buckets.

use std::collections::HashMap;
use std::sync::Arc;

use gauntlet_engine::Fault;

use crate::driver::{Blas, BlasCall, Context, Graph, Module};

const REMEMBERED_STEPS: usize = 256;

#[derive(PartialEq, Eq, Hash)]
pub enum Launch {
    Kernel { name: &'static str, blocks: [usize; 3], threads: usize, shared_bytes: usize, params: Vec<u8> },
    Blas(BlasCall),
}

struct CachedGraph {
    last: u64,
    graph: Option<Graph>,
}

pub struct Launcher {
    context: Arc<Context>,
    steps: HashMap<Vec<Launch>, CachedGraph>,
    clock: u64,
    module: Module,
    pub blas: Option<Blas>,
}

impl Launcher {
    pub fn new(context: &Arc<Context>, module: Module, blas: Option<Blas>) -> Self {
        Self { context: context.clone(), steps: HashMap::new(), clock: 0, module, blas }
    }

    pub fn one_by_one(&mut self, launches: &[Launch]) -> Result<(), Fault> {
        launches.iter().try_for_each(|launch| match launch {
            Launch::Kernel { name, blocks, threads, shared_bytes, params } => {
                self.module.launch(name, *blocks, [*threads, *shared_bytes], params)
            }
            Launch::Blas(call) => self.blas.as_ref().expect("it agreed to the call").launch(call),
        })
    }

    /// A step is captured only the second time that it is seen. The first time, libraries may load their kernels, which
    /// is not allowed during a capture.
    pub fn as_graph(&mut self, launches: Vec<Launch>) -> Result<(), Fault> {
        let graph = match self.steps.remove(&launches).map(|seen| seen.graph) {
            None => None,
            Some(Some(graph)) => Some(graph),
            Some(None) => match Graph::capture(&self.context.clone(), || self.one_by_one(&launches)) {
                Err(Fault::OutOfMemory) => None,
                graph => Some(graph?),
            },
        };
        graph.as_ref().map_or_else(|| self.one_by_one(&launches), Graph::launch)?;
        if self.steps.len() == REMEMBERED_STEPS {
            let oldest = self.steps.values().map(|seen| seen.last).min();
            self.steps.retain(|_, seen| Some(seen.last) != oldest);
        }
        self.clock += 1;
        self.steps.insert(launches, CachedGraph { last: self.clock, graph });
        Ok(())
    }
}
