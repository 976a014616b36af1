package listener

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/rankmesh/rankmesh/internal/certs"
	"github.com/rankmesh/rankmesh/internal/testing/certtest"
)

func TestPlaintextDriversMustBeLocal(t *testing.T) {
	near, log := serve(t, Options{Socket: filepath.Join(t.TempDir(), "s")})
	for _, addr := range near.Addrs() {
		must(t, call(t.Context(), dial(t, addr, nil), drive, make([]byte, 1<<20)))
	}
	if log.String() != "" {
		t.Errorf("nothing was wrong, but the log has %s", log)
	}

	far, log := serve(t, Options{Wrap: fromAfar})
	conn := dial(t, far.Addr(), nil)
	for range 3 {
		wantCode(t, "drive", call(t.Context(), conn, drive, nil), codes.PermissionDenied)
	}
	for _, method := range []string{check, inspect, peerRPC} {
		wantCode(t, method, call(t.Context(), conn, method, nil), codes.OK)
	}
	if strings.Count(log.String(), "\n") != 1 || !strings.Contains(log.String(), "192.0.2.1") {
		t.Errorf("want one warning that names the caller, got %s", log)
	}
}

func TestTokenStandsInForDriversOnly(t *testing.T) {
	files, token := certtest.New(t).Issue(), certtest.File(t, "first\n")
	h, log := serve(t, Options{TLS: certtest.Load(t, files), TokenFile: token, Socket: filepath.Join(t.TempDir(), "s")})
	conn := dial(t, h.Addr(), certtest.Load(t, certs.Files{CA: files.CA}).Peer())
	try := func(header, method string, code codes.Code) {
		t.Helper()
		ctx := t.Context()
		if header != "" {
			ctx = metadata.AppendToOutgoingContext(ctx, "authorization", header)
		}
		wantCode(t, header+" "+method, call(ctx, conn, method, nil), code)
	}
	try("", check, codes.OK)
	for _, method := range []string{drive, inspect} {
		try("Bearer firs", method, codes.Unauthenticated)
		try("bearer  first", method, codes.OK)
		try("", method, codes.Unauthenticated) // though the connection has shown it before
	}
	try("Bearer first", peerRPC, codes.Unauthenticated)

	must(t, os.WriteFile(token, []byte("second"), 0o600))
	try("Bearer first", drive, codes.Unauthenticated)
	try("Bearer second", drive, codes.OK)
	must(t, os.WriteFile(token, nil, 0o600))
	try("Bearer ", drive, codes.Unauthenticated)

	for _, method := range []string{drive, inspect, peerRPC} {
		must(t, call(t.Context(), dial(t, h.Addr(), h.DialCredentials()), method, nil))
	}
	socket := dial(t, h.Addrs()["SOCKET"], nil)
	must(t, call(t.Context(), socket, drive, nil))
	wantCode(t, "link on the socket", call(t.Context(), socket, peerRPC, nil), codes.Unauthenticated)
	if strings.Contains(log.String(), "firs") {
		t.Errorf("the log has the token: %s", log)
	}
}

func TestHealthPort(t *testing.T) {
	h, _ := serve(t, Options{TLS: certtest.Load(t, certtest.New(t).Issue()), HealthListen: "127.0.0.1:0"})
	conn := dial(t, h.Addrs()["HEALTH_LISTEN"], nil)
	for method, code := range map[string]codes.Code{check: codes.OK, inspect: codes.OK, drive: codes.Unimplemented, peerRPC: codes.Unimplemented} {
		wantCode(t, method, call(t.Context(), conn, method, nil), code)
	}
	far := &caller{host: netip.MustParseAddr("192.0.2.1")}
	for method, code := range map[string]codes.Code{
		check: codes.OK, inspect: codes.PermissionDenied, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": codes.PermissionDenied,
	} {
		_, err := h.controls[1].policy.check(t.Context(), far, method)
		wantCode(t, method, err, code)
	}
}

func TestDataNeedsAnAcceptedHello(t *testing.T) {
	h, _ := serve(t, Options{})
	conn := dial(t, h.Addr(), nil)
	wantCode(t, "no hello", sendChunk(t, conn, 1), codes.Unauthenticated)
	hello(t, conn, "wrong")
	wantCode(t, "wrong hello", sendChunk(t, conn, 1), codes.Unauthenticated)
	hello(t, conn, "right")
	must(t, sendChunk(t, conn, 1<<20))
	wantCode(t, "another connection", sendChunk(t, dial(t, h.Addr(), nil), 1), codes.Unauthenticated)
}
