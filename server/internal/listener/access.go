package listener

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"strings"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"

	rankmeshv1 "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/grpccodec"
	"github.com/rankmesh/rankmesh/internal/settings"
)

const (
	peerService    = "rankmesh.v1.PeerService"
	inspectService = "rankmesh.v1.InspectService"
	healthService  = "grpc.health.v1.Health"
)

// A policy says who may call what on one port.
type policy struct {
	tls, healthPort bool
	tokenFile       string
}

// check returns an error if c may not call method. Otherwise it reports
// whether the call proves that c belongs here. A service that it does not know
// gets the rule for CollectiveService.
func (p policy) check(ctx context.Context, c *caller, method string) (proven bool, err error) {
	service, _, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	readOnly := service == inspectService || strings.HasPrefix(service, "grpc.reflection.")
	socket := !c.host.IsValid()
	switch {
	case service == healthService:
		return false, nil
	case p.healthPort && c.host.IsLoopback():
		return false, nil
	case p.healthPort:
		return false, status.Error(codes.PermissionDenied,
			"this port answers only health checks from other hosts; use a port-forward, or the rank's own port")
	case service == peerService && p.tls && !c.certified:
		return false, status.Error(codes.Unauthenticated, "links need a client certificate")
	case service == peerService:
		return false, nil // the hello is the proof
	case c.certified || socket:
		return true, nil
	case p.tls:
		err := p.checkToken(ctx)
		return err == nil, err
	case readOnly:
		return false, nil
	case c.host.IsLoopback():
		return true, nil
	}
	return false, status.Error(codes.PermissionDenied,
		"without TLS this service answers only on loopback or a Unix socket; give the rank RANKMESH_TLS_CERT, _KEY and _CA")
}

// checkToken reads the file on every call, so that removing a token revokes it.
func (p policy) checkToken(ctx context.Context) error {
	given, err := auth.AuthFromMD(ctx, "bearer")
	if err != nil {
		return status.Error(codes.Unauthenticated, `present a client certificate, or the header "authorization: Bearer TOKEN"`)
	}
	token, err := settings.Token(p.tokenFile)
	if err != nil {
		return status.Error(codes.Unauthenticated, "the rank cannot read its RANKMESH_TOKEN_FILE")
	}
	// Hashing first keeps the token's length out of the timing too.
	a, b := sha256.Sum256([]byte(strings.TrimSpace(given))), sha256.Sum256([]byte(token))
	if subtle.ConstantTimeCompare(a[:], b[:]) == 0 {
		return status.Error(codes.Unauthenticated, "the token is not the one in the rank's RANKMESH_TOKEN_FILE")
	}
	return nil
}

func (a *accessControl) serverOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.Creds(a.credentials()),
		grpc.ForceServerCodecV2(grpccodec.Codec{}),
		grpc.InTapHandle(a.screen),
		grpc.ChainUnaryInterceptor(meterUnary),
		grpc.ChainStreamInterceptor(meterStream, watchWelcome),
		grpc.MaxRecvMsgSize(maxMessageBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.MaxConcurrentStreams(maxStreams),
		grpc.ConnectionTimeout(a.limits.Silence),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
	}
}

// authorize is the middleware's auth function.
func (a *accessControl) authorize(ctx context.Context) (context.Context, error) {
	c := callerOf(ctx)
	method, _ := grpc.Method(ctx)
	_, err := a.policy.check(ctx, c, method)
	if err != nil {
		c.refused("access", method+": "+status.Convert(err).Message())
	}
	return ctx, err
}

// screen sees a call's headers before anything is allocated for it. Trust is
// given here because a unary request is read before authorize runs, and a
// driver's may exceed a stranger's allowance.
func (a *accessControl) screen(ctx context.Context, info *tap.Info) (context.Context, error) {
	c := callerOf(ctx)
	if info.FullMethodName == rankmeshv1.PeerService_Data_FullMethodName && !c.linked.Load() {
		const detail = "no link is open on this connection"
		c.refused("access", detail)
		return nil, status.Error(codes.Unauthenticated, detail)
	}
	if c.trusted.Load() {
		return ctx, nil
	}
	proven, err := a.policy.check(ctx, c, info.FullMethodName)
	if proven {
		c.trust()
		return ctx, nil
	}
	if int(c.unread.Load()) > a.limits.Unread {
		const detail = "too many unread replies on a connection that has not authenticated"
		c.drop("bytes", detail)
		return nil, status.Error(codes.ResourceExhausted, detail)
	}
	if int(c.streams.Load()) >= a.limits.Streams {
		c.refused("streams", "too many open calls")
		return nil, status.Errorf(codes.ResourceExhausted,
			"a connection that has not authenticated may have %d calls open", a.limits.Streams)
	}
	if err == nil {
		c.heard()
	}
	var watching int32
	if info.FullMethodName == grpc_health_v1.Health_Watch_FullMethodName {
		watching = 1
	}
	c.streams.Add(1)
	c.watchers.Add(watching)
	context.AfterFunc(ctx, func() {
		c.streams.Add(-1)
		c.watchers.Add(-watching)
	})
	return ctx, nil
}

// watchWelcome learns from a Control stream that its hello was accepted.
func watchWelcome(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if info.FullMethod == rankmeshv1.PeerService_Control_FullMethodName {
		stream = controlStream{stream, callerOf(stream.Context())}
	}
	return handler(srv, stream)
}

type controlStream struct {
	grpc.ServerStream
	caller *caller
}

func (s controlStream) SendMsg(m any) error {
	if signal, ok := m.(*rankmeshv1.Signal); ok && signal.GetWelcome().GetAnswer() == rankmeshv1.Welcome_ANSWER_ACCEPTED {
		s.caller.linked.Store(true)
		s.caller.trust()
	}
	return s.ServerStream.SendMsg(m)
}
