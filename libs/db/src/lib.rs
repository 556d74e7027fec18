//! Opens a service's database and brings it to the current schema.

use std::path::Path;
use std::time::Duration;

use sea_orm::sqlx::sqlite::{SqliteJournalMode, SqliteSynchronous};
use sea_orm::{ConnectOptions, Database, DatabaseConnection, DbErr};
use sea_orm_migration::MigratorTrait;

/// Decodes a column that holds an API message. The contracts stay compatible, so older rows always decode.
pub fn decode<M: prost::Message + Default>(column: &[u8]) -> Result<M, DbErr> {
    M::decode(column).map_err(|error| DbErr::Type(error.to_string()))
}

/// Opens the SQLite file at `path`, creating it if need be, and applies the migrations that it lacks.
pub async fn open<M: MigratorTrait>(path: &Path) -> Result<DatabaseConnection, DbErr> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|error| DbErr::Custom(format!("{}: {error}", folder.display())))?;
    }
    // The path goes in as an option, since a URL would give `?` and `%` in it a meaning.
    let path = path.to_owned();
    let mut options = ConnectOptions::new("sqlite://records");
    options.max_connections(4).sqlx_logging(false).map_sqlx_sqlite_opts(move |sqlite| {
        sqlite
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30))
    });
    let database = Database::connect(options).await?;
    M::up(&database, None).await?;
    Ok(database)
}
