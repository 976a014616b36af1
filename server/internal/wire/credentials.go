package wire

import (
	"context"
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/rankmesh/rankmesh/internal/fault/outage"
)

// Settings are a rank's choices for all its connections.
type Settings struct {
	// Congestion names a TCP congestion control, or is empty for the default.
	Congestion string
	Power      *outage.Switch
}

// Credentials makes every connection that inner secures a [Conn].
func Credentials(inner credentials.TransportCredentials, settings Settings) credentials.TransportCredentials {
	return wrapped{inner, settings}
}

type wrapped struct {
	credentials.TransportCredentials
	settings Settings
}

func (w wrapped) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	s := newSocket(raw, w.settings)
	secured, info, err := w.TransportCredentials.ClientHandshake(ctx, authority, s)
	if err != nil {
		return nil, nil, err
	}
	c := newConn(secured, s)
	c.frame.left = clientPreface
	return c, authInfo{info, c}, nil
}

func (w wrapped) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	s := newSocket(raw, w.settings)
	secured, info, err := w.TransportCredentials.ServerHandshake(s)
	if err != nil {
		return nil, nil, err
	}
	c := newConn(secured, s)
	c.intake.frame.left = clientPreface
	return c, authInfo{info, c}, nil
}

func (w wrapped) Clone() credentials.TransportCredentials {
	return wrapped{w.TransportCredentials.Clone(), w.settings}
}

// authInfo carries a Conn to the streams that run on it.
type authInfo struct {
	credentials.AuthInfo
	conn *Conn
}

// Unwrap returns what the inner credentials learnt of the peer.
func (a authInfo) Unwrap() credentials.AuthInfo { return a.AuthInfo }

// ConnOf returns the connection of the stream with that context, or nil.
func ConnOf(ctx context.Context) *Conn {
	p, ok := peer.FromContext(ctx)
	if !ok {
		return nil
	}
	for info := p.AuthInfo; ; {
		switch i := info.(type) {
		case authInfo:
			return i.conn
		case interface{ Unwrap() credentials.AuthInfo }:
			info = i.Unwrap()
		default:
			return nil
		}
	}
}
