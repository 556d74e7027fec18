//! `gauntlet rate`: ratings from a file of votes, with no platform.

use std::path::PathBuf;

use anyhow::Context;
use gauntlet_datafiles::votes::{self, Files};
use gauntlet_stats::style::Control;
use gauntlet_stats::{Poll, rate as fit};

use crate::view::Output;
use crate::view::ratings::Report;

#[derive(clap::Args)]
pub struct VoteFiles {
    /// Rows with model_a, model_b and winner, or an arena's export, as JSON, JSON Lines or CSV. - is standard input
    file: PathBuf,
    /// A file with the replies that were voted on, joined on `id`, for votes that do not include them
    #[arg(long, value_name = "FILE")]
    pairs: Option<PathBuf>,
}

impl VoteFiles {
    pub fn paths(&self) -> Files<'_> {
        Files { votes: &self.file, pairs: self.pairs.as_deref() }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum ControlArg {
    /// The replies' length
    Length,
    /// The replies' length, headings, list items and bold text
    Style,
}

#[derive(clap::Args)]
pub struct RatingArgs {
    /// Fix this entry's rating at 1000, and rate the others relative to it [default: the mean is 1000]
    #[arg(long, value_name = "NAME")]
    pub anchor: Option<String>,
    /// Remove the effect of the replies' length or style from the ratings
    #[arg(long)]
    pub control: Option<ControlArg>,
    /// Also show the win rate of each entry against each other entry
    #[arg(long)]
    pub matrix: bool,
    /// Also write the rows as CSV, safe to open in a spreadsheet
    #[arg(long, value_name = "FILE")]
    pub export: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct RateArgs {
    #[command(flatten)]
    files: VoteFiles,
    #[command(flatten)]
    rating: RatingArgs,
}

pub async fn rate(args: RateArgs, out: Output) -> anyhow::Result<()> {
    tokio::task::spawn_blocking(move || report(&args)?.print(args.rating.export.as_deref(), out)).await?
}

fn report(RateArgs { files, rating }: &RateArgs) -> anyhow::Result<Report> {
    let control = match rating.control {
        None => Control::None,
        Some(ControlArg::Length) => Control::Length,
        Some(ControlArg::Style) => Control::Style,
    };
    anyhow::ensure!(files.pairs.is_none() || control != Control::None, "--pairs: has no effect without --control");
    if let Some(export) = rating.export.as_ref().and_then(|path| path.canonicalize().ok()) {
        let mut read = files.pairs.iter().chain([&files.file]).flat_map(|path| path.canonicalize());
        anyhow::ensure!(read.all(|path| path != export), "--export: it would replace a file that is being rated");
    }
    let votes = votes::read(files.paths(), control != Control::None)?.print_warnings();
    let find = |name: &String| votes.entry(name).with_context(|| format!("--anchor: no vote names {name:?}"));
    let anchor = rating.anchor.as_ref().map(find).transpose()?;
    let ratings = fit(&Poll::of_votes(votes.names().len(), votes.all.iter().copied(), control), anchor);
    Ok(Report::new(&votes, &ratings, control, rating.matrix))
}
