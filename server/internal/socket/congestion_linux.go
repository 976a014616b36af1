package socket

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"
)

// setCongestion gives a socket the named congestion control. By default it only
// replaces BBR, which paces a burst at the rate that it last saw and so holds
// back a collective's. Reno is the one that any process may choose.
func setCongestion(fd uintptr, name string) error {
	if name == "" {
		current, err := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		if err != nil || !strings.HasPrefix(current, "bbr") {
			return err
		}
		name = "reno"
	}
	return unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
}

// CheckCongestion returns why this process cannot use a congestion control.
func CheckCongestion(name string) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if setCongestion(uintptr(fd), name) != nil {
		return errors.New("the kernel refuses it; choose one from net.ipv4.tcp_allowed_congestion_control")
	}
	return nil
}
