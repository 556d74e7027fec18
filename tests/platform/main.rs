//! The `gauntlet` binary, through its command line and its public APIs alone.

mod api;
mod cancellation;
mod completions;
mod decide;
mod endpoints;
mod gpu;
mod hub;
mod lifecycle;
mod quantization;
mod rate;
mod references;
mod replica;
mod run;
mod safety;
mod stress;
mod support;
