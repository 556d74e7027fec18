//! The `gauntlet` binary, through its command line and its public APIs alone.

mod access;
mod api;
mod battles;
mod cancellation;
mod completions;
mod confinement;
mod decide;
mod endpoints;
mod gpu;
mod help;
mod hub;
mod json_calls;
mod judges;
mod lifecycle;
mod long_lists;
mod origin;
mod quantization;
mod rate;
mod references;
mod replica;
mod retirement;
mod run;
mod safety;
mod stress;
mod support;
mod troupe;
