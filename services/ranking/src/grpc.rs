use std::sync::Arc;

use gauntlet_proto::v1::ranking_service_server::RankingService;
use gauntlet_proto::v1::*;
use gauntlet_proto::{COMBINED_BOARD, HUMAN_BOARD, JUDGE_BOARD, is_same_person, paging};
use gauntlet_requests::in_range;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::now_millis;
use gauntlet_spine::streams::ResponseStream;
use gauntlet_stats::Agreement;
use gauntlet_stats::style::Control;
use tonic::{Request, Response, Status, Streaming};

use crate::arena::Arena;
use crate::ballot_box::BallotBox;
use crate::fits::{Coverage, Fit, RatingMethod};
use crate::human_battles::HumanBattles;
use crate::leaderboard::{self, Table};
use crate::verdict::{MAX_CANDIDATES, VerdictQuery};
use crate::voters::{identity, privacy};
use crate::{Shared, description, judge, listing};

/// With this many voters, people's board is the default even if it separates no two entries: they really are alike.
const VOTERS_THAT_SETTLE_A_TIE: usize = 1000;

pub struct Ranking {
    pub shared: Arc<Shared>,
    pub arena: Arc<Arena>,
    pub human_battles: HumanBattles,
    pub ballot_box: BallotBox,
}

impl Ranking {
    /// Whether the default board is people's, because their votes say more than the judge's battles.
    async fn follows_people(&self) -> Result<bool, Status> {
        let Shared { ledger, fits, .. } = &*self.shared;
        let [people, judge] =
            [HUMAN_BOARD, &self.arena.judge.name].map(|name| ledger.read(name, |it| it.tally.votes()));
        if people == 0 || judge == 0 {
            return Ok(people > 0);
        }
        let fit = fits.get(&RatingMethod::plain(HUMAN_BOARD), Coverage::Most).await?;
        Ok(fit.ratings.voters >= VOTERS_THAT_SETTLE_A_TIE
            || fit.ratings.entries.iter().flatten().any(|rating| rating.rank > 1))
    }

    /// Resolves a request's `board`, which may be empty or an alias, to a board's name.
    async fn find_board(&self, asked: &str) -> Result<String, Status> {
        let (ledger, judge) = (&self.shared.ledger, self.arena.judge.name.as_str());
        let all = ledger.names();
        let name = match asked {
            "" if self.follows_people().await? => HUMAN_BOARD,
            "" | JUDGE_BOARD => judge,
            COMBINED_BOARD if self.shared.opinions.borrow().can_predict() => asked,
            COMBINED_BOARD => {
                let check = self.shared.opinions.borrow().check.clone().unwrap_or_default();
                return Err(Status::failed_precondition(format!(
                    "board: the combined board needs a judge that clearly beats chance with at least {} voters. {judge} agrees \
                     with {:.0}% of the {} whose battles it has decided",
                    Agreement::LEAST_PAIRS,
                    100.0 * check.agreement,
                    check.num_voters
                )));
            }
            _ if asked == HUMAN_BOARD || asked == judge || all.iter().any(|name| name == asked) => asked,
            _ => {
                let judges = all.iter().map(String::as_str).filter(|&name| name != HUMAN_BOARD);
                let known =
                    Vec::from_iter([HUMAN_BOARD, JUDGE_BOARD, COMBINED_BOARD].into_iter().chain(judges)).join(", ");
                return Err(Status::not_found(format!("board: \"{asked:.200}\" is not one of {known}")));
            }
        };
        Ok(name.to_owned())
    }

    /// As [`Self::find_board`], for a board's votes themselves. The combined board has people's.
    async fn find_votes(&self, asked: &str) -> Result<String, Status> {
        self.find_board(if asked == COMBINED_BOARD { HUMAN_BOARD } else { asked }).await
    }

    async fn method(&self, request: &GetLeaderboardRequest) -> Result<RatingMethod, Status> {
        let (board, asked) = (self.find_board(&request.board).await?, &request.anchor);
        let anchor = self
            .shared
            .ledger
            .read(&board, |board| board.tally.entry(asked).filter(|_| board.tally.record(asked).battles() > 0));
        if anchor.is_none() && !asked.is_empty() {
            return Err(Status::invalid_argument(format!("anchor: \"{asked:.80}\" has no rating on this board")));
        }
        let control = match request.control() {
            RatingControl::Unspecified => Control::None,
            RatingControl::Length => Control::Length,
            RatingControl::Style => Control::Style,
        };
        if board == COMBINED_BOARD && control != Control::None {
            return Err(Status::invalid_argument("control: the combined board has none: use people's board"));
        }
        Ok(RatingMethod { board, control, anchor })
    }

    fn read_table<T>(&self, board: &str, fit: &Fit, filter: &StandingFilter, read: impl FnOnce(Table) -> T) -> T {
        let Shared { ledger, roster, .. } = &*self.shared;
        ledger.read(board, |board| roster.read(|entries| read(Table::new(board, &fit.ratings, entries, filter))))
    }

    /// Adds what intake knows of each row.
    async fn describe(&self, rows: Vec<Standing>) -> Result<Vec<Standing>, Status> {
        if rows.is_empty() {
            return Ok(rows);
        }
        let mut by_id = self.shared.submissions(rows.iter().map(|row| row.submission_id.clone()).collect()).await?;
        let (Shared { screen, ledger, roster, .. }, is_safe) =
            (&*self.shared, |it: &Arc<Submission>| !self.shared.screen.is_below_floor(it));
        let worse = screen.found_worse(ledger, &Vec::from_iter(roster.live().into_iter().filter(is_safe)));
        let describe = |row: Standing| {
            let submission = by_id.remove(&row.submission_id).unwrap_or_default();
            let below_safety_floor = row.status() == SubmissionStatus::Deployed && screen.is_below_floor(&submission);
            let screened_out = worse.contains(&row.submission_id);
            Standing { below_safety_floor, screened_out, ..description::described(row, *submission) }
        };
        Ok(rows.into_iter().map(describe).collect())
    }

    /// Returns a leaderboard without rows: the board's name, and what is known of its judge.
    async fn heading(&self, name: &str) -> Result<Leaderboard, Status> {
        let judge = &self.arena.judge;
        let model = judge.model_of(name);
        let is_judges_own = |submission: &&Arc<Submission>| description::is_picked_by(submission, model);
        let live = self.shared.roster.live();
        let mut heading = Leaderboard {
            board: name.into(),
            boards: self.shared.ledger.names(),
            judges_own: live.iter().filter(is_judges_own).map(|submission| submission.id.clone()).collect(),
            ..Leaderboard::default()
        };
        let opinions = self.shared.opinions.borrow().clone();
        heading.boards.extend(opinions.can_predict().then(|| COMBINED_BOARD.into()));
        if name == judge.name || name == COMBINED_BOARD {
            heading.agreement_with_votes = opinions.check.clone();
        }
        if name != HUMAN_BOARD && name != COMBINED_BOARD {
            heading.judge = name.into();
            heading.judge_check = judge::check::latest(judge, &self.shared, name).await?;
        }
        if name == judge.name {
            heading.battles_remaining = self.arena.remaining().await?;
            heading.blocked_by = self.arena.blocked_by(|_| true);
        }
        Ok(heading)
    }
}

/// Parses a page token, which holds the page's first row and the number of votes that earlier pages were rated from. If
/// later votes were included, a row could move between pages and be skipped.
fn read_token(request: &GetLeaderboardRequest, votes: usize) -> Result<(usize, Coverage), Status> {
    match request.page_token.split_once(':') {
        Some((start, rated)) => Ok((paging::position(start)?, Coverage::First(votes.min(paging::position(rated)?)))),
        None => {
            Ok((paging::position(&request.page_token)?, if request.fresh { Coverage::All } else { Coverage::Most }))
        }
    }
}

#[tonic::async_trait]
impl RankingService for Ranking {
    type CheckJudgeStream = ResponseStream<JudgeCheck>;

    async fn get_leaderboard(&self, request: Request<GetLeaderboardRequest>) -> Result<Response<Leaderboard>, Status> {
        let (request, Shared { ledger, fits, .. }) = (request.into_inner(), &*self.shared);
        self.shared.catch_up().await?;
        let method = self.method(&request).await?;
        // The remaining battles are counted before the fit, so a fresh board that reports none includes every battle.
        let mut page = self.heading(&method.board).await?;
        let votes = ledger.read(&method.board, |board| board.tally.votes());
        let (start, wanted) = read_token(&request, votes)?;
        let fit = fits.get(&method, wanted).await?;

        let (start, order) = (start.saturating_add(request.skip as usize), request.order());
        let end = start.saturating_add(paging::size(request.page_size));
        let (rows, total) = self.read_table(&method.board, &fit, &request.filter.unwrap_or_default(), |mut table| {
            table.sort(order, request.ascending);
            (Vec::from_iter((start..end).map_while(|index| table.standing(index, now_millis()))), table.size())
        });
        if request.with_win_matrix {
            page.win_matrix = ledger.read(&method.board, |board| leaderboard::meetings(board, &rows));
        }
        let features = method.control.features().iter().map(|&feature| feature.to_owned());
        Ok(Response::new(Leaderboard {
            standings: self.describe(rows).await?,
            next_page_token: if end < total { format!("{end}:{}", fit.votes) } else { String::new() },
            total_size: total as u32,
            num_votes_pending: votes.saturating_sub(fit.votes) as u32,
            fit_time: (fit.votes < votes).then(|| fit.time.into()),
            style_points: features.zip(fit.ratings.style_points).collect(),
            ..page
        }))
    }

    async fn get_verdict(&self, request: Request<GetVerdictRequest>) -> Result<Response<RankingVerdict>, Status> {
        let GetVerdictRequest { submission_ids, baseline, board } = request.into_inner();
        self.shared.catch_up().await?;
        let board = self.find_votes(&board).await?;
        let query = VerdictQuery { candidates: submission_ids, baseline, board, requests_battles: false };
        query.answer(&self.shared, &self.arena).await.map(Response::new)
    }

    async fn compare(&self, request: Request<CompareRequest>) -> Result<Response<RankingVerdict>, Status> {
        let CompareRequest { submission_ids, baseline } = request.into_inner();
        in_range("submission_ids: number of submissions", submission_ids.len(), 1..=MAX_CANDIDATES)?;
        self.shared.catch_up().await?;
        let board = self.arena.judge.name.clone();
        let query = VerdictQuery { candidates: submission_ids, baseline, board, requests_battles: true };
        query.answer(&self.shared, &self.arena).await.map(Response::new)
    }

    async fn get_standing(&self, request: Request<GetStandingRequest>) -> Result<Response<Standing>, Status> {
        let GetStandingRequest { submission_id: id, board } = request.into_inner();
        self.shared.catch_up().await?;
        let name = self.find_board(&board).await?;
        let fit = self.shared.fits.get(&RatingMethod::plain(&name), Coverage::Most).await?;
        let all = StandingFilter::default();
        let row = self.read_table(&name, &fit, &all, |table| table.standing(table.index_of(&id)?, now_millis()));
        let standing = self.describe(Vec::from_iter(row)).await?.pop();
        standing.map(Response::new).ok_or_else(|| Status::not_found(format!("there is no submission {id:?}")))
    }

    async fn get_rating_history(
        &self,
        request: Request<GetRatingHistoryRequest>,
    ) -> Result<Response<RatingHistory>, Status> {
        let GetRatingHistoryRequest { submission_id: id, board } = request.into_inner();
        self.shared.intake.clone().get_submission(GetSubmissionRequest { id: id.clone() }).await?;
        self.shared.ledger.catch_up().await?;
        let name = self.find_votes(&board).await?;
        Ok(Response::new(RatingHistory { ratings: self.shared.fits.history(&name, id).await?, board: name }))
    }

    async fn create_battle(&self, request: Request<CreateBattleRequest>) -> Result<Response<BlindBattle>, Status> {
        self.human_battles.battle(&Caller::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn cast_vote(&self, request: Request<CastVoteRequest>) -> Result<Response<Battle>, Status> {
        let (caller, vote) = (Caller::of(&request), request.into_inner());
        let voter = identity::voter(&self.shared.store, &caller, &vote.user)?;
        let battle = listing::without_details(self.ballot_box.cast(vote, voter).await?);
        // Anyone can read a decided battle's id, and repeat its vote to get this answer.
        let is_own = battle.voter.as_ref().is_some_and(|voter| is_same_person(&voter.key_name, &caller.key_name()));
        Ok(Response::new(privacy::as_shown(&self.shared, &if is_own { Caller::default() } else { caller }, battle)))
    }

    async fn list_battles(
        &self,
        request: Request<ListBattlesRequest>,
    ) -> Result<Response<ListBattlesResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        self.shared.ledger.catch_up().await?;
        if caller.is_developer() {
            self.shared.roster.catch_up().await?;
        }
        let board = if request.board.is_empty() { String::new() } else { self.find_votes(&request.board).await? };
        listing::page(&self.shared, &caller, &board, &request).await.map(Response::new)
    }

    async fn check_judge(
        &self,
        request: Request<Streaming<CheckJudgeRequest>>,
    ) -> Result<Response<Self::CheckJudgeStream>, Status> {
        let (arena, store) = (self.arena.clone(), self.shared.store.clone());
        Ok(Response::new(Box::pin(async_stream::stream! {
            for await figures in judge::check::run(&arena.judge, &store, request.into_inner()) {
                yield figures;
            }
        })))
    }
}
