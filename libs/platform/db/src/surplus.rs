//! Closes the connections that a burst has left over.
//!
//! A pool hands out its connections in turn, so under the lightest steady load none reaches its idle timeout. Behind a
//! pooler in session mode, each would tie up one of the server's connections for good.

use std::time::Duration;

use sqlx::PgPool;

const KEPT_IDLE: usize = 2;
const INTERVAL: Duration = Duration::from_secs(1);

pub async fn keep_closing(pool: PgPool) {
    while !pool.is_closed() {
        tokio::time::sleep(INTERVAL).await;
        if pool.num_idle() > KEPT_IDLE
            && let Some(mut connection) = pool.try_acquire()
        {
            connection.close_on_drop();
        }
    }
}

#[cfg(test)]
mod tests {
    use sea_orm::ConnectionTrait;
    use sea_orm_migration::{MigrationTrait, MigratorTrait};

    use super::*;

    struct NoTables;

    impl MigratorTrait for NoTables {
        fn migrations() -> Vec<Box<dyn MigrationTrait>> {
            Vec::new()
        }
    }

    #[tokio::test]
    #[ignore = "needs PostgreSQL: use infra/scripts/with-servers"]
    async fn a_pool_shrinks_after_a_burst_while_it_is_polled() {
        let database = crate::open::<NoTables>(&crate::scratch::postgres().await, "test").await.unwrap();
        let (pool, mut burst) = (database.get_postgres_connection_pool(), Vec::new());
        for _ in 0..KEPT_IDLE + 3 {
            burst.push(pool.acquire().await.unwrap());
        }
        drop(burst);
        let polling = async {
            while pool.size() as usize > KEPT_IDLE + 1 {
                database.execute_unprepared("SELECT 1").await.unwrap();
                tokio::time::sleep(INTERVAL / 10).await;
            }
        };
        tokio::time::timeout(60 * INTERVAL, polling).await.expect("the pool shrinks");
    }
}
