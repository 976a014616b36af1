package listener

import (
	"bytes"
	"cmp"
	"context"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	rankmeshv1 "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	drive   = "/rankmesh.v1.CollectiveService/Echo"
	inspect = "/" + inspectService + "/Echo"
	check   = "/" + healthService + "/Check"
	peerRPC = rankmeshv1.PeerService_Identify_FullMethodName
)

// echo stands in for a service. It panics, or says much, when asked to.
func echo(name string) *grpc.ServiceDesc {
	return &grpc.ServiceDesc{ServiceName: name, Streams: []grpc.StreamDesc{{
		StreamName: "Echo", ServerStreams: true,
		Handler: func(_ any, stream grpc.ServerStream) error {
			m := new(wrapperspb.BytesValue)
			if err := stream.RecvMsg(m); err != nil {
				return err
			}
			switch string(m.GetValue()) {
			case "panic":
				panic("private detail")
			case "much":
				m.Value = make([]byte, 1<<20)
			}
			return stream.SendMsg(m)
		},
	}}}
}

// links welcomes a hello whose proof is "right".
type links struct {
	rankmeshv1.UnimplementedPeerServiceServer
}

func (links) Identify(context.Context, *rankmeshv1.IdentifyRequest) (*rankmeshv1.IdentifyResponse, error) {
	return new(rankmeshv1.IdentifyResponse), nil
}

func (links) Control(stream rankmeshv1.PeerService_ControlServer) error {
	for {
		signal, err := stream.Recv()
		if err != nil {
			return err
		}
		welcome := &rankmeshv1.Welcome{Answer: rankmeshv1.Welcome_ANSWER_STRANGER}
		if string(signal.GetHello().GetProof()) == "right" {
			welcome.Answer = rankmeshv1.Welcome_ANSWER_ACCEPTED
		}
		if err := stream.Send(&rankmeshv1.Signal{Kind: &rankmeshv1.Signal_Welcome{Welcome: welcome}}); err != nil {
			return err
		}
	}
}

func (links) Data(stream rankmeshv1.PeerService_DataServer) error {
	chunk, err := stream.Recv()
	if err != nil {
		return err
	}
	return stream.Send(chunk)
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func serve(t *testing.T, opts Options) (*Host, *logBuffer) {
	t.Helper()
	log := new(logBuffer)
	opts.Listen, opts.Logger = "127.0.0.1:0", slog.New(slog.NewTextHandler(log, nil))
	opts.Limits = cmp.Or(opts.Limits, LimitsFor(1))
	h, err := Listen(opts)
	must(t, err)
	t.Cleanup(h.Close)
	h.Registrar().RegisterService(echo("rankmesh.v1.CollectiveService"), nil)
	h.Registrar().RegisterService(echo(inspectService), nil)
	rankmeshv1.RegisterPeerServiceServer(h.Registrar(), links{})
	h.Serve()
	return h, log
}

func dial(t *testing.T, addr net.Addr, creds credentials.TransportCredentials) *grpc.ClientConn {
	t.Helper()
	if creds == nil {
		creds = insecure.NewCredentials()
	}
	target := "passthrough:///" + addr.String()
	if addr.Network() == "unix" {
		target = "unix:" + addr.String()
	}
	conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(creds), grpc.WithStaticStreamWindowSize(64<<10))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func dialRaw(t *testing.T, addr net.Addr) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", addr.String())
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

func call(ctx context.Context, conn *grpc.ClientConn, method string, payload []byte) error {
	return conn.Invoke(ctx, method, wrapperspb.Bytes(payload), new(wrapperspb.BytesValue))
}

func hello(t *testing.T, conn *grpc.ClientConn, proof string) {
	t.Helper()
	stream, err := rankmeshv1.NewPeerServiceClient(conn).Control(t.Context())
	must(t, err)
	must(t, stream.Send(&rankmeshv1.Signal{Kind: &rankmeshv1.Signal_Hello{Hello: &rankmeshv1.Hello{Proof: []byte(proof)}}}))
	_, err = stream.Recv()
	must(t, err)
}

func sendChunk(t *testing.T, conn *grpc.ClientConn, size int) error {
	return conn.Invoke(t.Context(), rankmeshv1.PeerService_Data_FullMethodName,
		&rankmeshv1.Chunk{Payload: make([]byte, size)}, new(rankmeshv1.Chunk))
}

func wantCode(t *testing.T, what string, err error, code codes.Code) {
	t.Helper()
	if status.Code(err) != code {
		t.Errorf("%s: got %v, want %v", what, err, code)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fromAfar makes every loopback caller look as if it were on another host.
func fromAfar(inner credentials.TransportCredentials) credentials.TransportCredentials {
	return afar{inner}
}

type afar struct {
	credentials.TransportCredentials
}

func (a afar) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return a.TransportCredentials.ServerHandshake(farConn{raw})
}

type farConn struct{ net.Conn }

func (farConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 1} }
