from ._listener import (
    PROVIDER_GUID as PROVIDER_GUID,
    PROVIDER_NAME as PROVIDER_NAME,
    EtwListener as EtwListener,
)
