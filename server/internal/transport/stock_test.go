//go:build linux

package transport_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/transport/lane"
)

// These tests put generated code on stock grpc-go at the other end of a lane. The
// least window that it takes is 64 KiB; with 0 it sizes the window itself, by PINGs.
var stockWindows = []int32{0, 1 << 16}

// echo decodes chunks with protobuf and sends them back, until they end.
func echo(rpc interface {
	Recv() (*pb.Chunk, error)
	Send(*pb.Chunk) error
}) error {
	for {
		c, err := rpc.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if c.Padding = nil; rpc.Send(c) != nil {
			return errors.New("the call has ended")
		}
	}
}

// bounce sends more than any window holds, takes it all back, and ends the call.
func bounce(t *testing.T, conn *lane.Conn, e *end) {
	e.attach(0, conn)
	call, _ := e.exchanges(append(assorted(), repeated(5, chunk.MaxPayload)...))
	check(t, call())
	e.channel.Close()
	eventually(t, "the lane is closed", func() bool { return e.open.Load() == 0 })
}

func TestALaneCallsAStockServer(t *testing.T) {
	for _, window := range stockWindows {
		var options []grpc.ServerOption
		if window > 0 {
			options = append(options, grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window))
		}
		outcome := make(chan error, 1)
		addr := serveData(t, options, func(rpc pb.PeerService_DataServer) error {
			token := metadata.ValueFromIncomingContext(rpc.Context(), lane.TokenKey)
			outcome <- errors.Join(rpc.SendHeader(metadata.Pairs(lane.TokenKey, fmt.Sprint("\xff", token))), echo(rpc))
			return nil
		})
		e := newEnd(t)
		conn, token, err := dialLane(&e.host, addr, insecure.NewCredentials())
		if check(t, err); string(token) != "\xff[dialler]" {
			t.Errorf("the token is %q", token)
		}
		bounce(t, conn, e)
		check(t, <-outcome)
	}
}

func TestAStockClientCallsALane(t *testing.T) {
	for _, window := range stockWindows {
		var options []grpc.DialOption
		if window > 0 {
			options = append(options, grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(window))
		}
		e, l, accepted := newEnd(t), listen(t), make(chan error, 1)
		var conn *lane.Conn
		go func() {
			var err error
			conn, err = acceptLane(&e.host, l, insecure.NewCredentials(), func(theirs []byte) ([]byte, error) { return append(theirs, 0), nil })
			accepted <- err
		}()
		rpc := callData(t, metadata.AppendToOutgoingContext(e.ctx, lane.TokenKey, "\xff"), l.Addr().String(), options)
		check(t, <-accepted)
		outcome := make(chan error, 1)
		go func() { outcome <- echo(rpc) }()
		bounce(t, conn, e)
		header, err := rpc.Header()
		if check(t, err, <-outcome); !slices.Equal(header.Get(lane.TokenKey), []string{"\xff\x00"}) {
			t.Errorf("the header is %q", header)
		}
	}
}

func TestAStatusCrossesBetweenALaneAndStockGRPC(t *testing.T) {
	refusal := status.Error(codes.PermissionDenied, "100% no: ü")
	e, l := newEnd(t), listen(t)
	go func() {
		_, _ = acceptLane(&e.host, l, insecure.NewCredentials(), func([]byte) ([]byte, error) { return nil, refusal })
	}()
	if _, err := callData(t, e.ctx, l.Addr().String(), nil).Recv(); !errors.Is(err, refusal) {
		t.Errorf("the client got %v", err)
	}

	addr := serveData(t, nil, func(pb.PeerService_DataServer) error { return refusal })
	if _, _, err := dialLane(&e.host, addr, insecure.NewCredentials()); !errors.Is(err, refusal) {
		t.Errorf("the lane got %v", err)
	}

	addr = serveData(t, nil, func(rpc pb.PeerService_DataServer) error {
		_ = rpc.SendHeader(nil)
		return refusal
	})
	conn, _, err := dialLane(&e.host, addr, insecure.NewCredentials())
	check(t, err)
	e.attach(0, conn)
	if err := e.receives(repeated(1, 1))(); err == nil || !strings.Contains(err.Error(), "100% no: ü") {
		t.Errorf("after the headers, the lane got %v", err)
	}
}
