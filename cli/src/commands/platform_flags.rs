//! The flags that set up a platform in this process, which a platform elsewhere would ignore.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::platform::PlatformArgs;

/// The first that was typed. Clap's own conflicts would also refuse one that is merely set in the environment.
/// It must be flattened before [`PlatformArgs`], which takes the values away.
pub struct LocalFlag(pub Option<String>);

impl FromArgMatches for LocalFlag {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let platform = PlatformArgs::augment_args(Command::new("platform"));
        let is_typed =
            |flag: &&clap::Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        Ok(Self(platform.get_arguments().find(is_typed).and_then(clap::Arg::get_long).map(String::from)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|found| *self = found)
    }
}

impl Args for LocalFlag {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
