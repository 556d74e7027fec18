{
  outputs = _: { inherit (import ./. { system = "x86_64-linux"; }) lib; };
}
