"""The only paths that reach an engine. All are POST."""

from gateway.apis.call import Call
from gateway.apis.chat import ChatCall
from gateway.apis.completions import CompletionCall
from gateway.apis.embeddings import EmbeddingsCall
from gateway.apis.messages import CountTokensCall, MessagesCall
from gateway.apis.rerank import RerankCall, ScoreCall
from gateway.apis.responses import ResponsesCall
from gateway.apis.tokenize import DetokenizeCall, TokenizeCall

ROUTES: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
    "/v1/messages/count_tokens": CountTokensCall,
    "/v1/embeddings": EmbeddingsCall,
    "/rerank": RerankCall,
    "/v1/rerank": RerankCall,
    "/v2/rerank": RerankCall,
    "/score": ScoreCall,
    "/v1/score": ScoreCall,
    "/tokenize": TokenizeCall,
    "/detokenize": DetokenizeCall,
}
