package listener

import (
	"log/slog"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
)

type exhausted struct{ net.Listener }

func (exhausted) Accept() (net.Conn, error) {
	return nil, &net.OpError{Op: "accept", Err: os.NewSyscallError("accept4", syscall.EMFILE)}
}

func TestRunningOutOfDescriptorsIsLogged(t *testing.T) {
	var log strings.Builder
	l := shortageListener{exhausted{}, newRefusals(slog.New(slog.NewTextHandler(&log, nil)), nil)}
	if _, err := l.Accept(); err == nil || !strings.Contains(log.String(), "ulimit -n") {
		t.Errorf("got %v, and the log %q", err, log.String())
	}
}
