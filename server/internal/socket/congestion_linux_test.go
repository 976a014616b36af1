package socket

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLinksDoNotUseBBRUnlessAsked(t *testing.T) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	must(t, err)
	defer func() { _ = unix.Close(fd) }()
	current := func() string {
		name, err := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		must(t, err)
		return name
	}
	system := current()
	want := system
	if strings.HasPrefix(system, "bbr") {
		want = "reno"
	}
	for _, step := range [][2]string{{"", want}, {"reno", "reno"}, {system, system}} {
		must(t, setCongestion(uintptr(fd), step[0]))
		if got := current(); got != step[1] {
			t.Errorf("%q gave %s, not %s", step[0], got, step[1])
		}
	}
	if CheckCongestion("nonesuch") == nil {
		t.Error("an unknown name was accepted")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
