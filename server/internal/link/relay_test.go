//go:build linux

package link

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/rankmesh/rankmesh/server/internal/transport/lane"
)

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// A relay passes bytes through, as NAT does, and can treat lanes badly.
type relay struct {
	// refuse closes new lanes, swallow drops what the open ones carry, and cut closes
	// them at their next byte.
	refuse, swallow, cut atomic.Bool
	// impostor, if set, is where lanes go in place of the rank.
	impostor string
	// carried counts the bytes of lanes, in both directions.
	carried atomic.Int64
}

// via is for [job].
func (r *relay) via(t *testing.T) func(int, string) string {
	return func(_ int, addr string) string {
		l := listen(t)
		go func() {
			for {
				conn, err := l.Accept()
				if err != nil {
					return
				}
				go r.serve(conn, addr)
			}
		}()
		return l.Addr().String()
	}
}

func (r *relay) serve(conn net.Conn, addr string) {
	defer conn.Close()
	near, isLane, err := lane.Sniff(conn)
	if err != nil || isLane && r.refuse.Load() {
		return
	}
	if isLane && r.impostor != "" {
		addr = r.impostor
	}
	far, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	pass := func(to, from net.Conn) {
		defer to.Close()
		if isLane {
			_, _ = io.Copy(laneWriter{to, r}, from)
		} else {
			_, _ = io.Copy(to, from)
		}
	}
	go pass(near, far)
	pass(far, near)
}

type laneWriter struct {
	to io.Writer
	*relay
}

func (w laneWriter) Write(p []byte) (int, error) {
	switch {
	case w.cut.Load():
		return 0, net.ErrClosed
	case w.swallow.Load():
		return len(p), nil
	}
	w.carried.Add(int64(len(p)))
	return w.to.Write(p)
}

// viaHTTP2 puts Go's reverse proxy before each rank. It has one connection to the rank
// for all calls if shared is set, as Traefik and Envoy do, and else one for each, as nginx does.
func viaHTTP2(t *testing.T, shared bool) func(int, string) string {
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	return func(_ int, addr string) string {
		upstream := &http.Transport{Protocols: &h2c, MaxConnsPerHost: 1}
		server := &http.Server{Protocols: &h2c, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: addr})
			proxy.Transport, proxy.FlushInterval, proxy.ErrorLog = upstream, -1, log.New(io.Discard, "", 0)
			if !shared {
				proxy.Transport = upstream.Clone()
			}
			proxy.ModifyResponse = func(r *http.Response) error {
				if code := r.Header["Grpc-Status"]; code != nil { // the proxy cuts gRPC's refusal into two frames
					r.Trailer = http.Header{"Grpc-Status": code, "Grpc-Message": r.Header["Grpc-Message"]}
				}
				return nil
			}
			proxy.ServeHTTP(w, r)
		}), BaseContext: func(net.Listener) context.Context { return t.Context() }}
		l := listen(t)
		go func() { _ = server.Serve(l) }()
		t.Cleanup(func() { _ = server.Close() })
		return l.Addr().String()
	}
}
