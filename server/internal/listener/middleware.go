package listener

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// middleware is what all of a host's gRPC servers share.
type middleware struct {
	logger  *slog.Logger
	metrics *rpcMetrics // nil if nobody reads them
}

// serverOptions chains metrics, logging, recovery and auth, outermost first.
func (m middleware) serverOptions(authorize auth.AuthFunc) []grpc.ServerOption {
	// Logging and metrics do work for every message, which links cannot afford.
	notLink := selector.MatchFunc(func(_ context.Context, call interceptors.CallMeta) bool {
		return call.Service != peerService
	})
	var unary []grpc.UnaryServerInterceptor
	var stream []grpc.StreamServerInterceptor
	if m.metrics != nil {
		unary = append(unary, m.metrics.UnaryServerInterceptor())
		stream = append(stream, selector.StreamServerInterceptor(m.metrics.StreamServerInterceptor(), notLink))
	}
	log := logging.LoggerFunc(func(ctx context.Context, level logging.Level, message string, fields ...any) {
		m.logger.Log(ctx, slog.Level(level), message, fields...)
	})
	// The StartCall event is not safe on bidirectional streams.
	logOptions := []logging.Option{logging.WithLogOnEvents(logging.FinishCall), logging.WithLevels(level)}
	onPanic := recovery.WithRecoveryHandlerContext(m.recovered)
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(append(unary,
			logging.UnaryServerInterceptor(log, logOptions...),
			recovery.UnaryServerInterceptor(onPanic),
			auth.UnaryServerInterceptor(authorize))...),
		grpc.ChainStreamInterceptor(append(stream,
			selector.StreamServerInterceptor(logging.StreamServerInterceptor(log, logOptions...), notLink),
			recovery.StreamServerInterceptor(onPanic),
			auth.StreamServerInterceptor(authorize))...),
	}
}

// level keeps quiet about errors that a caller can cause at will, as gRPC's
// own Internal for a malformed message, so that nobody can flood the log.
// Refusals and panics are reported where they happen.
func level(code codes.Code) logging.Level {
	if code == codes.DataLoss {
		return logging.LevelError
	}
	return logging.LevelDebug
}

// recovered keeps the stack in the log and away from the caller.
func (m middleware) recovered(ctx context.Context, value any) error {
	method, _ := grpc.Method(ctx)
	m.logger.ErrorContext(ctx, "panic in a gRPC handler", "method", method, "panic", fmt.Sprint(value), "stack", string(debug.Stack()))
	return status.Error(codes.Internal, "the rank failed to handle this call; its log has the cause")
}
