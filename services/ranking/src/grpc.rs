use std::sync::Arc;

use gauntlet_proto::v1::ranking_service_server::RankingService;
use gauntlet_proto::v1::*;
use gauntlet_proto::{HUMAN_BOARD, JUDGE_BOARD, paging};
use gauntlet_spine::streams::ResponseStream;
use gauntlet_spine::{client, now_millis};
use tonic::{Request, Response, Status, Streaming};

use crate::arena::Arena;
use crate::ballot_box::BallotBox;
use crate::people::People;
use crate::store::{Log, Selection, unavailable};
use crate::{Shared, board, judge};

pub struct Ranking {
    pub shared: Arc<Shared>,
    pub arena: Arc<Arena>,
    pub people: People,
    pub ballot_box: BallotBox,
}

impl Ranking {
    /// The name of the board that a request means, and those of all that have battles.
    async fn find_board(&self, asked: &str) -> Result<(String, Vec<String>), Status> {
        let boards = self.shared.ledger.now().await?;
        let (judge, all) = (self.arena.judge.name.as_str(), Vec::from_iter(boards.keys().cloned()));
        let name = match asked {
            "" if boards.get(HUMAN_BOARD).is_some_and(|board| !board.votes.all.is_empty()) => HUMAN_BOARD,
            "" | JUDGE_BOARD => judge,
            _ if asked == HUMAN_BOARD || asked == judge || boards.contains_key(asked) => asked,
            _ => {
                let judges = all.iter().map(String::as_str).filter(|&name| name != HUMAN_BOARD);
                let known = Vec::from_iter([HUMAN_BOARD, JUDGE_BOARD].into_iter().chain(judges)).join(", ");
                return Err(Status::not_found(format!("board: \"{asked:.200}\" is not one of {known}")));
            }
        };
        Ok((name.to_owned(), all))
    }

    /// With every row that passes the request's filter.
    async fn leaderboard(&self, request: GetLeaderboardRequest) -> Result<Leaderboard, Status> {
        let (name, boards) = self.find_board(&request.board).await?;
        let submissions = client::submissions(&self.shared.intake, &[]).await?;
        let (mut battles_remaining, mut blocked_by) = (0, String::new());
        if name == self.arena.judge.name {
            // Counted first, so that a board with none remaining holds every battle.
            battles_remaining = self.arena.schedule(&submissions).await?.remaining();
            blocked_by.clone_from(&self.arena.blocked_by.borrow());
        }
        let is_judges_own = |submission: &&Submission| {
            let spec = submission.spec.as_ref().filter(|_| submission.status() == SubmissionStatus::Deployed);
            let picks = |spec: &&SubmissionSpec| spec.generation_params.as_ref().is_none_or(|it| it.best_of != Some(1));
            spec.filter(picks).is_some_and(|spec| spec.reward_model == name)
        };
        let judges_own = submissions.iter().filter(is_judges_own).map(|submission| submission.id.clone()).collect();

        let rank = move |board: &_| board::leaderboard(board, submissions, &request, now_millis());
        let mut ranked = self.shared.ledger.read_board(&name, rank).await??;
        for row in ranked.standings.iter_mut().filter(|row| row.status() == SubmissionStatus::Deployed) {
            row.below_safety_floor = self.people.is_below_floor(row.family_friendly_score);
        }
        Ok(Leaderboard {
            judge: if name == HUMAN_BOARD { String::new() } else { name.clone() },
            judge_check: self.shared.store.latest_check(&name).await.map_err(unavailable)?,
            board: name,
            boards,
            battles_remaining,
            blocked_by,
            judges_own,
            ..ranked
        })
    }
}

#[tonic::async_trait]
impl RankingService for Ranking {
    type CheckJudgeStream = ResponseStream<JudgeCheck>;

    async fn get_leaderboard(&self, request: Request<GetLeaderboardRequest>) -> Result<Response<Leaderboard>, Status> {
        let request = request.into_inner();
        let (start, size): (usize, _) = (paging::position(&request.page_token)?, paging::size(request.page_size));
        let with_win_matrix = request.with_win_matrix;
        let mut page = self.leaderboard(request).await?;
        page.standings.drain(..start.min(page.standings.len()));
        page.next_page_token = paging::cut(&mut page.standings, size, |_| (start + size).to_string());
        if with_win_matrix {
            let ids = page.standings.iter().map(|row| row.submission_id.clone()).collect();
            page.win_matrix = self.shared.ledger.read_board(&page.board, move |it| board::win_matrix(it, &ids)).await?;
        }
        Ok(Response::new(page))
    }

    async fn get_standing(&self, request: Request<GetStandingRequest>) -> Result<Response<Standing>, Status> {
        let GetStandingRequest { submission_id: id, board } = request.into_inner();
        let rows = self.leaderboard(GetLeaderboardRequest { board, ..Default::default() }).await?.standings;
        let standing = rows.into_iter().find(|standing| standing.submission_id == id);
        standing.map(Response::new).ok_or_else(|| Status::not_found(format!("there is no submission {id:?}")))
    }

    async fn get_rating_history(
        &self,
        request: Request<GetRatingHistoryRequest>,
    ) -> Result<Response<RatingHistory>, Status> {
        let GetRatingHistoryRequest { submission_id: id, board } = request.into_inner();
        self.shared.intake.clone().get_submission(GetSubmissionRequest { id: id.clone() }).await?;
        let (name, _) = self.find_board(&board).await?;
        let ratings = self.shared.ledger.read_board(&name, move |board| board::history(board, &id)).await?;
        Ok(Response::new(RatingHistory { board: name, ratings }))
    }

    async fn create_battle(&self, request: Request<CreateBattleRequest>) -> Result<Response<BlindBattle>, Status> {
        self.people.battle(request.into_inner().conversation.unwrap_or_default()).await.map(Response::new)
    }

    async fn cast_vote(&self, request: Request<CastVoteRequest>) -> Result<Response<Battle>, Status> {
        self.ballot_box.cast(request.into_inner()).await.map(Response::new)
    }

    async fn list_battles(
        &self,
        request: Request<ListBattlesRequest>,
    ) -> Result<Response<ListBattlesResponse>, Status> {
        let ListBattlesRequest { page_size, page_token, submission_id, board, with_feedback } = request.into_inner();
        let (after, size) = (paging::position(&page_token)?, paging::size(page_size));
        let board = if board.is_empty() { board } else { self.find_board(&board).await?.0 };
        let (log, judge) = if board == HUMAN_BOARD { (Log::HumanVotes, "") } else { (Log::JudgeVotes, board.as_str()) };
        let only = Selection { judge, submission_id: &submission_id, with_feedback };
        let mut page = self.shared.store.list(log, only, after, size as u64 + 1).await.map_err(unavailable)?;
        let next_page_token = paging::cut(&mut page, size, |(place, _)| place.to_string());
        Ok(Response::new(ListBattlesResponse {
            battles: page.into_iter().map(|(_, battle)| battle).collect(),
            next_page_token,
        }))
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
