# Starts a platform on the folder $data, which ends with the script that sources this. It sets GAUNTLET and GAUNTLET_SERVER.
if [[ -z ${GAUNTLET:-} ]]; then
    cargo build --release --locked --package gauntlet
    GAUNTLET=${CARGO_TARGET_DIR:-../../target}/release/gauntlet
fi
mkdir -p "$data"
coproc platform { exec "$GAUNTLET" up --data "$data" --listen 127.0.0.1:0 --json 2>>"$data/platform.log"; }
trap 'kill "$platform_PID"; wait' EXIT
read -r announced <&"${platform[0]}" || { tail -n 1 "$data/platform.log" >&2 && exit 1; }
GAUNTLET_SERVER=$(grep -o '127\.0\.0\.1:[0-9]*' <<<"$announced" | head -n 1)
export GAUNTLET_SERVER
