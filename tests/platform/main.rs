//! The `gauntlet` binary, through its command line and its public APIs alone.

mod api;
mod cancellation;
mod completions;
mod hub;
mod lifecycle;
mod real_models;
mod run;
mod support;
