from servers import free_port


def test_a_port_is_never_given_out_twice():
    assert len({free_port() for _ in range(1000)}) == 1000
