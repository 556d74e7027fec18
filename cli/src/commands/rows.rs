//! How much of a long list a command prints.

use gauntlet_proto::paging::MAX_PAGE_SIZE;

#[derive(Clone, Copy, clap::Args)]
pub struct RowArgs {
    /// Print at most this many rows [default: 20 for `list`, 50 for `leaderboard` and `voters`, 10 for `battles`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Print every row
    #[arg(long, conflicts_with = "limit")]
    all: bool,
}

impl RowArgs {
    pub const ALL: Self = Self { limit: None, all: true };

    /// Applies `limit` as the default, unless `--limit` or `--all` was given.
    pub fn or_at_most(self, limit: u32) -> Self {
        Self { limit: self.limit.or((!self.all).then_some(limit)), ..self }
    }

    /// Returns the size of the next page after `rows` rows have been fetched, or `None` once there are enough.
    pub fn next_page(self, rows: usize) -> Option<u32> {
        let limit = self.limit.unwrap_or(u32::MAX);
        Some(limit.saturating_sub(rows as u32).min(MAX_PAGE_SIZE)).filter(|&size| size > 0)
    }
}
