use std::path::{Path, PathBuf};
use std::time::Duration;

use sea_orm::{ConnectOptions, DbErr};
use sqlx::Executor;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteJournalMode, SqliteSynchronous};

/// A call waits this long for a connection, which is enough to outlast a restart of PostgreSQL.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);
/// This timeout frees the locks of a copy that is cut off in the middle of a transaction.
const SESSION_SETUP: &str = "SET idle_in_transaction_session_timeout = '120s'";
/// Idle connections close soon. Behind a pooler in session mode, each would tie up one of the server's connections.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, clap::Args)]
#[group(id = "database")]
pub struct Args {
    /// Keep records in PostgreSQL: postgres://USER:PASSWORD@HOST/DATABASE [default: SQLite, in the data folder]
    #[arg(long, env = "GAUNTLET_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
}

impl Args {
    pub fn location(&self, data: &Path) -> anyhow::Result<Location> {
        let Some(url) = &self.database_url else {
            return Ok(Location::Folder(data.to_owned()));
        };
        // An empty URL is refused too. Otherwise a mistake would leave a service on its own SQLite file, and a gateway
        // with no keys. The parser's error is not shown, since it would repeat the password.
        let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
        anyhow::ensure!(
            is_postgres && url.parse::<PgConnectOptions>().is_ok(),
            "--database-url: must be a URL such as postgres://USER:PASSWORD@HOST/DATABASE, with any / ? # in the password percent-encoded"
        );
        Ok(Location::Postgres(url.clone()))
    }
}

#[derive(Clone)]
pub enum Location {
    /// Each service has a SQLite file there.
    Folder(PathBuf),
    Postgres(String),
}

/// The password is left out, so this is safe to log.
impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => write!(f, "SQLite in {}", folder.display()),
            Self::Postgres(url) => {
                let options = url.parse::<PgConnectOptions>().map_err(|_| std::fmt::Error)?;
                write!(
                    f,
                    "PostgreSQL at {}:{}/{}",
                    options.get_host(),
                    options.get_port(),
                    options.get_database().unwrap_or_default()
                )
            }
        }
    }
}

impl Location {
    /// Whether other copies of the service may be using it.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub(crate) fn options(&self, service: &str) -> Result<ConnectOptions, DbErr> {
        let mut options = match self {
            Self::Folder(folder) => {
                let made = std::fs::create_dir_all(folder);
                made.map_err(|error| DbErr::Custom(format!("{}: {error}", folder.display())))?;
                sqlite(folder.join(format!("{service}.sqlite")))
            }
            Self::Postgres(url) => postgres(url, format!("gauntlet-{service}")),
        };
        options.sqlx_logging(false);
        Ok(options)
    }
}

fn sqlite(path: PathBuf) -> ConnectOptions {
    // The path is passed as an option, since `?` and `%` in it would be special characters in a URL.
    let mut options = ConnectOptions::new("sqlite://records");
    options.max_connections(4).map_sqlx_sqlite_opts(move |sqlite| {
        sqlite
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            // Text that is deleted or erased must not stay in the file's free pages.
            .pragma("secure_delete", "ON")
            .busy_timeout(Duration::from_secs(30))
    });
    options
}

fn postgres(url: &str, name: String) -> ConnectOptions {
    let mut options = ConnectOptions::new(url);
    options.max_connections(8).acquire_timeout(ACQUIRE_TIMEOUT);
    // PgBouncer refuses a connection that has `options` or `extra_float_digits` among its startup parameters.
    options.map_sqlx_postgres_opts(move |postgres| postgres.application_name(&name).extra_float_digits(None));
    options.map_sqlx_postgres_pool_opts(|pool| {
        let set_up =
            pool.after_connect(|session, _| Box::pin(async { session.execute(SESSION_SETUP).await.map(drop) }));
        set_up.idle_timeout(IDLE_TIMEOUT)
    });
    options
}
