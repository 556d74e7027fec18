//! Opens a service's database, in a SQLite file or in PostgreSQL, and migrates it to the current schema.

mod location;
mod lock;
pub mod scratch;
mod surplus;

pub use location::{Args, Location};
pub use lock::{Held, Lock, alone};
use sea_orm::{Database, DatabaseConnection, DbErr};
use sea_orm_migration::MigratorTrait;

/// Decodes a column that holds an API message. The contracts stay compatible, so older rows always decode.
pub fn decode<M: prost::Message + Default>(column: &[u8]) -> Result<M, DbErr> {
    M::decode(column).map_err(|error| DbErr::Type(error.to_string()))
}

/// Makes a caller's text safe to store in a text column or compare with one. PostgreSQL fails a statement that holds a
/// NUL.
pub fn text(given: &str) -> String {
    given.replace('\0', "\u{fffd}")
}

/// Connects and migrates. Several copies of a service may do this at once: one applies the pending migrations while the
/// others wait.
pub async fn open<M: MigratorTrait>(location: &Location, service: &str) -> Result<DatabaseConnection, DbErr> {
    let database = Database::connect(location.options(service)?).await.map_err(|error| {
        let cause =
            if error.to_string().contains("timed out") { "it does not answer".into() } else { error.to_string() };
        DbErr::Custom(format!("cannot open {location}: {cause}"))
    })?;
    tracing::info!(service, "its records are in {location}");
    if location.is_shared() {
        let transaction = alone(&database, "migrations").await?;
        M::up(&transaction, None).await?;
        transaction.commit().await?;
        tokio::spawn(surplus::keep_closing(database.get_postgres_connection_pool().clone()));
    } else {
        M::up(&database, None).await?;
    }
    Ok(database)
}
