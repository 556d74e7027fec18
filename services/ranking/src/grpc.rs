use std::sync::Arc;

use gauntlet_proto::paging;
use gauntlet_proto::v1::ranking_service_server::RankingService;
use gauntlet_proto::v1::*;
use gauntlet_spine::client;
use tonic::{Request, Response, Status};

use crate::arena::Arena;
use crate::board;
use crate::store::unavailable;

pub struct Ranking(pub Arc<Arena>);

impl Ranking {
    async fn leaderboard(&self) -> Result<Leaderboard, Status> {
        let arena = &self.0;
        let submissions = client::submissions(&arena.intake, &[]).await?;
        // Counted first, so that a board with none remaining holds every battle.
        let battles_remaining = arena.matchmaker(&submissions).await?.remaining();
        let tallies = arena.store.tallies(&arena.judge.model).await.map_err(unavailable)?;
        Ok(Leaderboard {
            standings: board::standings(submissions, &tallies),
            next_page_token: String::new(),
            judge: arena.judge.model.clone(),
            battles_remaining,
            blocked_by: arena.blocked_by.borrow().clone(),
        })
    }
}

#[tonic::async_trait]
impl RankingService for Ranking {
    async fn get_leaderboard(&self, request: Request<GetLeaderboardRequest>) -> Result<Response<Leaderboard>, Status> {
        let (start, size): (usize, _) =
            (paging::position(&request.get_ref().page_token)?, paging::size(request.get_ref().page_size));
        let mut board = self.leaderboard().await?;
        board.standings.drain(..start.min(board.standings.len()));
        board.next_page_token = paging::cut(&mut board.standings, size, |_| (start + size).to_string());
        Ok(Response::new(board))
    }

    async fn get_standing(&self, request: Request<GetStandingRequest>) -> Result<Response<Standing>, Status> {
        let id = request.into_inner().submission_id;
        let standing = self.leaderboard().await?.standings.into_iter().find(|standing| standing.submission_id == id);
        standing.map(Response::new).ok_or_else(|| Status::not_found(format!("there is no submission {id:?}")))
    }

    async fn list_battles(
        &self,
        request: Request<ListBattlesRequest>,
    ) -> Result<Response<ListBattlesResponse>, Status> {
        let request = request.into_inner();
        let (after, size) = (paging::position(&request.page_token)?, paging::size(request.page_size));
        let mut page = self.0.store.list(after, &request.submission_id, size as u64 + 1).await.map_err(unavailable)?;
        let next_page_token = paging::cut(&mut page, size, |(place, _)| place.to_string());
        Ok(Response::new(ListBattlesResponse {
            battles: page.into_iter().map(|(_, battle)| battle).collect(),
            next_page_token,
        }))
    }
}
