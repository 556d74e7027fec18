//! Serves the mock on a free loopback port, which it prints.

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    println!("{}", gauntlet_mock::start()?);
    std::future::pending().await
}
