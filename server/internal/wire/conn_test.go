package wire

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault/outage"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

// sink is a stock protobuf receiver, so it also checks the bytes on the wire.
type sink struct {
	pb.UnimplementedPeerServiceServer
	got chan *pb.Chunk
}

func (s *sink) Data(stream pb.PeerService_DataServer) error {
	if err := stream.Send(&pb.Chunk{}); err != nil {
		return err
	}
	for {
		c, err := stream.Recv()
		if err != nil {
			return err
		}
		s.got <- c
	}
}

type pair struct {
	client   pb.PeerServiceClient
	got      chan *pb.Chunk
	receiver outage.Switch
}

func eachTransport(t *testing.T, test func(*testing.T, *pair)) {
	for name, creds := range map[string]credentials.TransportCredentials{"plain": insecure.NewCredentials(), "tls": selfSigned(t)} {
		t.Run(name, func(t *testing.T) {
			p := &pair{got: make(chan *pb.Chunk, 1000)}
			listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
			must(t, err)
			server := grpc.NewServer(append(ServerOptions(), grpc.Creds(Credentials(creds, Settings{Power: &p.receiver})))...)
			pb.RegisterPeerServiceServer(server, &sink{got: p.got})
			go func() { _ = server.Serve(listener) }()
			defer server.Stop()
			defer p.receiver.Thaw()
			conn, err := grpc.NewClient(listener.Addr().String(), append(DialOptions(), grpc.WithTransportCredentials(Credentials(creds, Settings{})))...)
			must(t, err)
			defer func() { _ = conn.Close() }()
			p.client = pb.NewPeerServiceClient(conn)
			test(t, p)
		})
	}
}

func selfSigned(t *testing.T) credentials.TransportCredentials {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, RootCAs: roots})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type sender struct {
	stream   pb.PeerService_DataClient
	conn     *Conn
	receipts Receipts
	wake     chan struct{}
}

func (p *pair) open(ctx context.Context, t *testing.T) *sender {
	stream, err := p.client.Data(ctx)
	must(t, err)
	_, err = stream.Recv()
	must(t, err)
	s := &sender{stream: stream, conn: ConnOf(stream.Context()), wake: make(chan struct{}, 1)}
	s.receipts.Wake = s.wake
	return s
}

func (s *sender) send(t *testing.T, seq uint64, pieces ...[]byte) {
	loan := NewLoan(&chunk.Header{Seq: seq}, pieces, &s.receipts)
	s.conn.Expect(loan)
	if err := s.stream.SendMsg(loan); err != nil {
		t.Error(err)
	}
	loan.Release()
}

func TestStreamsThatLendOneBufferKeepTheirOwnChunks(t *testing.T) {
	eachTransport(t, func(t *testing.T, p *pair) {
		data := make([]byte, chunk.MaxPayload)
		_, _ = rand.Read(data)
		sizes := []int{2, 511, 600, frameSize - 43, frameSize, 5*frameSize + 1, chunk.MaxPayload}
		senders := []*sender{p.open(t.Context(), t), p.open(t.Context(), t), p.open(t.Context(), t)}
		for _, s := range senders {
			go func() {
				for _, n := range sizes {
					s.send(t, uint64(n), data[:n/2], data[n/2:n])
				}
			}()
		}
		for range len(senders) * len(sizes) {
			if c := <-p.got; !bytes.Equal(c.GetPayload(), data[:c.GetSequence()]) {
				t.Fatalf("the chunk of %d bytes came damaged", c.GetSequence())
			}
		}
		for _, s := range senders {
			for s.receipts.Count.Load() < uint64(len(sizes)) {
				<-s.wake
			}
		}
	})
}

// Under the race detector this also shows that nothing reads the buffer.
func TestRecallFreesTheBufferWhileTheSocketIsFull(t *testing.T) {
	eachTransport(t, func(t *testing.T, p *pair) {
		const streams = 32 // more than the kernel holds
		var senders []*sender
		for range streams {
			senders = append(senders, p.open(t.Context(), t))
		}
		p.receiver.Freeze()
		data := bytes.Repeat([]byte{1}, chunk.MaxPayload)
		for _, s := range senders {
			s.send(t, 0, data)
		}
		time.Sleep(20 * time.Millisecond) // either way is right, but this reaches a half-done write
		senders[0].conn.Recall()
		clear(data)
		out := 0
		for _, s := range senders {
			if s.receipts.Count.Load() == 0 {
				out++
			}
		}
		if out == 0 {
			t.Fatal("all chunks had left, so nothing was recalled")
		}

		p.receiver.Thaw()
		for range streams {
			if c := <-p.got; bytes.Count(c.GetPayload(), []byte{1}) != len(data) {
				t.Fatal("a chunk was read from the buffer after Recall")
			}
		}
	})
}

func TestQuotaSettings(t *testing.T) {
	for setting, want := range map[string]bool{"max 100000\n": false, "-1\n": false, "200000 100000\n": true, "50000\n": true} {
		if isQuota(setting) != want {
			t.Errorf("isQuota(%q) is not %v", setting, want)
		}
	}
}
